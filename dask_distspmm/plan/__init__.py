"""Who multiplies what, and which rows travel: pure functions, with no Dask."""
