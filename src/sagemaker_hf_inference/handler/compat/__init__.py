"""Lets scripts that were written for other servers run unchanged."""
