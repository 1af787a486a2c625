"""Adapters that put a `Guard` into federated learning frameworks. Each needs its own extra."""
