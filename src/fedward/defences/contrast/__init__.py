"""Contrast, the default defence."""
