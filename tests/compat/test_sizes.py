import pytest
from dask.sizeof import sizeof

from dask_distspmm.kernels.blocks import to_block
from tests.helpers import FORMATS, matrix


@pytest.mark.parametrize("make", [*FORMATS.values(), to_block])
def test_dask_knows_the_size_of_a_chunk(make):
    M = matrix(100, 100)
    assert 9 * M.nnz < sizeof(make(M)) < 30 * M.nnz
