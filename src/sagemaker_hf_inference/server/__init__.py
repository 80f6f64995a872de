"""The HTTP front: one queue for each model, and the protocols that lead to it."""
