"""Work on single chunks. Nothing here knows about Dask."""
