"""The search for the text that a causal language model's backdoor forces, and for its trigger."""
