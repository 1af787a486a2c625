"""Run directories, summaries and pooling over seeds. Imports no torch."""
