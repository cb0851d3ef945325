"""Reading and writing sparse matrices.

Start at `read`, which has `formats` identify a file and then calls that format's module.
Formats that hold CSR or CSC arrays are sliced directly, by `compressed` and `store`. The
others give (row, column, value) entries, which `entries` sorts into blocks. `write` has
`to_zarr`, and `tables` has `from_edges`.
"""
