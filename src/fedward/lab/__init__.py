"""The laboratory: attacks, simulators and their execution. Only this package knows who attacks."""
