"""Products as Dask graphs."""
