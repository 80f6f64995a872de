"""Checks at the libraries' entry points, where a caller's data ends up however a script hands it on."""
