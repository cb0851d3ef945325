"""Products made visible: the page and JSON on Dask's dashboard, and a plan's picture."""
