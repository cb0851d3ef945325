"""The page of sparse products on Dask's dashboard, and the same reports as JSON."""
