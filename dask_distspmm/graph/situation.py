"""Turn a contraction, and the cluster as it is now, into a problem for the planner."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from distributed import Future

from dask_distspmm.cluster.pinning import pin_of
from dask_distspmm.cluster.survey import Survey, survey
from dask_distspmm.graph.contraction import Contraction
from dask_distspmm.kernels.checks import is_sparse
from dask_distspmm.planning.problem import Problem

K = TypeVar("K")


def assess(product: Contraction) -> tuple[Problem, Survey]:
    product.check_pairing()
    a, b = product.sparse, product.dense
    rows, columns = product.a_chunks
    blocks = {
        index: a.peek(product.block_key(index))
        for index in itertools.product(range(len(rows)), range(len(columns)))
    }
    tiles = {
        index: b.peek(product.tile_key(*index))
        for index in itertools.product(
            range(len(product.panels)), range(len(product.tile_lengths))
        )
    }
    chunks = itertools.chain(blocks.values(), tiles.values())
    cluster = survey([chunk for chunk in chunks if isinstance(chunk, Future)])
    known = None if product.transposed else a.known
    problem = Problem(
        row_lengths=rows,
        column_lengths=columns,
        tile_lengths=product.tile_lengths,
        panels=len(product.panels),
        b_bytes=math.prod(b.shape) * b.dtype.itemsize,
        workers=max(len(cluster.addresses), 1),
        threads_per_worker=cluster.threads_per_worker,
        a_is_held=all(isinstance(x, Future) or is_sparse(x) for x in blocks.values()),
        block_homes=_homes(blocks, cluster),
        tile_homes=_homes(tiles, cluster),
        footprints=known.footprints if known else None,
    )
    return problem, cluster


def _homes(chunks: Mapping[K, Any], cluster: Survey) -> dict[K, int]:
    """The worker of each chunk that is on one, or that an earlier product will make."""
    numbers = {address: n for n, address in enumerate(cluster.addresses)}
    homes = {}
    for index, chunk in chunks.items():
        if isinstance(chunk, Future):
            address = cluster.homes.get(chunk.key)
        else:
            address = pin.address if (pin := pin_of(chunk)) else None
        if address in numbers:
            homes[index] = numbers[address]
    return homes
