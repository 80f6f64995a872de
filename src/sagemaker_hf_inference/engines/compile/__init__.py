"""From a PyTorch model to a checked graph in the cache."""
