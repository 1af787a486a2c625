"""Runs the caller's model with other weights, and describes its inputs and state dict."""
