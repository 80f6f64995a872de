"""Endpoints: read what is there, work out the changes, and carry them out or take them back."""
