"""Endpoints: read what is there, plan the change, and carry it out or take it back."""
