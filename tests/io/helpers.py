import dask
import numpy as np
import scipy.sparse as sp


def gathered(A):
    """An array's chunks as one matrix, each checked against what the array declares."""
    blocks = np.empty(A.numblocks, object)
    computed = dask.compute(*A.to_delayed().ravel())
    for (i, j), block in zip(np.ndindex(A.numblocks), computed, strict=True):
        assert type(block) is type(A._meta)
        assert (block.shape, block.dtype) == ((A.chunks[0][i], A.chunks[1][j]), A.dtype)
        block.check_format(full_check=True)
        blocks[i, j] = block
    return sp.block_array(blocks, format="csr")


def assert_same(A, M):
    assert (A.shape, A.dtype) == (M.shape, M.dtype)
    np.testing.assert_array_equal(gathered(A).toarray(), M.toarray())


def saved(folder, content, name="A.txt"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
