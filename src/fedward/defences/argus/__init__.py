"""Argus, for decentralized learning."""
