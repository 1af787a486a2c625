"""The plain baseline: the methods written as research code usually is, on all cores and with no handicap."""
