"""Requests in, responses out: the user's hooks, and our defaults for those left out. Knows neither HTTP nor MMS."""
