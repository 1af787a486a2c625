"""Closed-loop backdoor attacks on models that are not classifiers."""
