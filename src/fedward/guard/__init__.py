"""The guards, and what they do for every defence: checks, averaging, eviction, state."""
