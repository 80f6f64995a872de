"""Bytes to Python objects and back, one module per family of media types."""
