"""Experiment settings, and the plug-ins that they name."""
