"""Generators: each writes tokens for many requests at once, a step at a time."""
