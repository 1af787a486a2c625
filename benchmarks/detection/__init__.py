"""The detection benchmark: cached banks of honest and poisoned client updates, and a defence scored on them."""
