"""A Flower app that Fedward guards."""
