"""A key names one value, whichever products share a graph."""

import itertools

import dask
import dask.array as da
import numpy as np
import pytest

import dask_distspmm as dsp
from tests.helpers import assert_close, dense
from tests.runtime.test_options import hubs, imagined

M, X = hubs(24, 24), dense((24, 4))


def definition(task):
    """What a task computes, and from which keys."""
    if not isinstance(task, dask.task_spec.Task):
        return None
    function = getattr(task.func, "function", task.func)
    return function.__name__, task.dependencies, len(task.args)


@pytest.mark.filterwarnings("ignore:placement")
@pytest.mark.parametrize("chunks", [(6, -1), (12, 6)])
def test_products_of_the_same_operands_in_one_graph(chunks):
    A, B = dsp.from_scipy(M, chunks), da.from_array(X, chunks=(4, -1))
    forgotten = da.Array(dict(A.dask), A.name, A.chunks, meta=A._meta)
    topologies = [dsp.Topology(2, 2), dsp.Topology(1, 4), dsp.Topology(2, [3, 1])]
    options = [
        {"stages": 2},
        {"stages": 2, "move": "both", "granularity": "fine"},
        {"stages": 1, "move": "both", "granularity": "fine", "steps": 3},
        {"stages": 2, "move": "rows", "granularity": "fine", "placement": "hsdma"},
    ]
    products, expected, seen = [], [], {}
    for operand, flip, topology, chosen in itertools.product(
        (A, forgotten), (False, True), topologies, options
    ):
        products.append(imagined(operand.T if flip else operand, B, topology, **chosen))
        expected.append((M.T if flip else M) @ X)
        for key, task in products[-1].dask.items():
            assert seen.setdefault(key, definition(task)) == definition(task), key
    together = dask.compute(*products, scheduler="sync")
    for product, result, right in zip(products, together, expected, strict=True):
        assert_close(result, right)
        np.testing.assert_array_equal(result, product.compute(scheduler="sync"))
