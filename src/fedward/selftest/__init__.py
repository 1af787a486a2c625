"""The self-test: simulates a federation on the caller's model, and measures what the caller's guard rejects."""
