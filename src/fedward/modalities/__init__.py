"""Input types: how each is perturbed, and how its out-of-distribution (OOD) inputs are generated."""
