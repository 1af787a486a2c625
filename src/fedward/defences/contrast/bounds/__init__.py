"""Bounds on accepted replies: every value that reaches the aggregate is inspected, bounded, or both."""
