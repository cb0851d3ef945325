"""Dask arrays of sparse chunks: their products, and NumPy's other operations on them.

To follow ``A @ B``, start in `matmul`. To follow any other operation, start in
`dispatch`, which sends Dask's functions to the modules here. `blockwise` has the helpers
that those modules share, `prepare` gets a matrix ready for many products, and `spmd` and
`fusion` run loops of products.

In this folder, "our array" is a sparse Dask array that this package made, or one derived
from such an array (`runtime.matrix.is_ours`). Other Dask arrays are left alone.
"""
