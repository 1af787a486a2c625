"""Reads from an update which label it was spent on, and whether honest data of that label explains it."""
