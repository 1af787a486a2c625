"""Table 2 of BackdoorIndicator (Li and Dai, USENIX Security 2024), measured beside the published figures."""
