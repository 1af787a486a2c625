"""Errors, settings, seeding, files and state-dict arithmetic, which every other package uses."""
