"""The tasks that give a matrix other blocks."""

import numpy as np
import pytest
import scipy.sparse
from dask.task_spec import Task

import dask_distspmm as dsp
from dask_distspmm.array.rechunk import rechunk_rows
from dask_distspmm.kernels.blocks import Block
from dask_distspmm.runtime.cluster.pins import Pin, pin_of
from dask_distspmm.runtime.graphs import run_all
from dask_distspmm.runtime.operands import Operand

M = scipy.sparse.random_array((12, 7), density=0.5, format="csr", rng=0)


def computed(source, blocks):
    return run_all("blocks", [Task(None, Block.to_scipy, x) for x in blocks], source)


@pytest.mark.parametrize("lengths", [(4, 4, 4), (12,), (4, 1, 7), (0, 6, 0, 6, 0)])
@pytest.mark.parametrize("is_known", [True, False])
def test_new_blocks_hold_their_rows(lengths, is_known):
    A = dsp.from_scipy(M, chunks=4)
    A = A if is_known else A.map_blocks(scipy.sparse.coo_matrix, dtype=A.dtype)
    blocks = computed(*rechunk_rows(Operand.of(A), lengths))
    assert tuple(block.shape[0] for block in blocks) == lengths
    assert (scipy.sparse.vstack(blocks) != M).nnz == 0


def test_only_blocks_that_change_are_cut_and_where_they_lie():
    A = dsp.from_scipy(M, chunks=4)
    pins = [Pin(f"worker-{n}", n) for n in range(3)]
    source, blocks = rechunk_rows(Operand.of(A), (4, 1, 7), pins)
    assert [*map(pin_of, source.graph.layers[source.name].values())] == [pins[1]] * 2
    assert np.shares_memory(computed(source, blocks)[0].data, A.dask[A.name, 0, 0].data)
