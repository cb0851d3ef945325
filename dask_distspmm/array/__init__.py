"""NumPy's meanings for Dask arrays of sparse chunks. `dispatch` is the way in."""
