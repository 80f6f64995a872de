"""Faster forward passes: compiled from a model, checked against it, and cached."""
