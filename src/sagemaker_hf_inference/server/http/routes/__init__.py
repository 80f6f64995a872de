"""Each protocol's routes, which join HTTP to its translation in `protocols`."""
