"""The parameters that a caller may give each pipeline."""
