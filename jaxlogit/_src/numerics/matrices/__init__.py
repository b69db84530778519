"""Every product with X, for each way in which it can be held."""
