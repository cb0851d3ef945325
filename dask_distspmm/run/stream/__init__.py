"""Products that do not fit in memory at once: every message is a gated Dask task."""
