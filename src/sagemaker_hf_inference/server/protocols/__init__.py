"""Each protocol only translates, to a request for the queue and back."""
