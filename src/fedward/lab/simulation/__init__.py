"""The federated and decentralized simulators."""
