"""Recovery from a backdoor: the history of rounds, attribution to clients, and removal of their contributions."""
