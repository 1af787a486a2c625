"""Trigger inversion: the searches that several detectors share."""
