"""Finds the fastest right config by running candidates: the search, the measuring and the sweep."""
