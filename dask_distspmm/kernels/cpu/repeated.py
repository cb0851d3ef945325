"""A block that is multiplied many times, with all that can be worked out once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.runs import MOST_COLUMNS, WINDOW, Runs, run_sums
from dask_distspmm.kernels.cpu.sums import row_sums
from dask_distspmm.kernels.cpu.tuning import Tuning, distance, tuned
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.teams import Team, cuts_for, in_slices

#: Of the addresses of own rows, the halo and the result, then a range of the work.
_Kernel = Callable[[int, int, int, int, int], None]


class Repeated:
    """The block is on the host. Its columns number a rank's own rows, then its halo."""

    def __init__(
        self, block: Block, team: Team | None, dtype: np.dtype[Any], width: int
    ) -> None:
        """For operands of this ``dtype``, and of any width that has the same `form_for`."""
        self.team, self.shape, self.runs = team, block.shape, None
        indices, values = block.indices, block.data.astype(dtype, copy=False)
        if self.form_for(width) == "runs":
            self.runs = Runs.of(block, dtype)
            # Only the runs are multiplied by. Their order will do to choose a tuning.
            indices, values = self.runs.indices[: block.nnz], self.runs.values
        self.block = Block(block.indptr, indices, values, block.shape)
        self.nbytes = self.block.nbytes + sum(x.nbytes for x in (self.runs or ())[:3])
        self.kernels: dict[Any, tuple[_Kernel, list[int]]] = {}

    @staticmethod
    def form_for(width: int) -> str:
        return "runs" if width <= MOST_COLUMNS else "rows"

    def times(
        self,
        own: np.ndarray,
        out: np.ndarray,
        accumulate: bool = False,
        halo: np.ndarray | None = None,
    ) -> None:
        """Set or add to ``out``. All are in C order, of one dtype, and they fit."""
        if not out.size:
            return
        target, base = address(out), address(own)
        form = (own.shape, accumulate, target % 64)
        if (found := self.kernels.get(form)) is None:
            found = self.kernels[form] = self._kernel(len(own), out, accumulate)
        kernel, cuts = found
        beyond = 0 if halo is None else address(halo) - own.nbytes
        if len(cuts) == 2:
            kernel(base, beyond, target, *cuts)
        else:
            run = functools.partial(kernel, base, beyond, target)
            in_slices(run, cuts, self.team)

    def _kernel(
        self, split: int, out: np.ndarray, accumulate: bool
    ) -> tuple[_Kernel, list[int]]:
        block, width, dtype = self.block, out[0].size, out.dtype
        stride, index = width * dtype.itemsize, block.indices.dtype
        size, has_halo = block.shape[1] * stride, split < block.shape[1]
        cuts = cuts_for(block, stride, self.team)
        if self.runs:
            ahead = distance(block, stride, size)
            words = Tuning(width - 1, accumulate, ahead=ahead).words()
            sums = run_sums(index, dtype, has_halo)
            runs = [array.ctypes.data for array in self.runs]

            def by_runs(own: int, halo: int, out: int, first: int, last: int) -> None:
                sums(*words, *runs, first, last, own, halo, split, out)

            return by_runs, sorted({-(-cut // WINDOW) for cut in cuts})

        sums = row_sums(index, dtype, dtype, "sum", has_halo)
        words = tuned(block, dtype, size, None, out, accumulate, reused=True).words()
        indptr = block.indptr.ctypes.data
        entries = (block.indices.ctypes.data, block.data.ctypes.data)

        def by_rows(own: int, halo: int, out: int, first: int, last: int) -> None:
            rows = (indptr + first * index.itemsize, *entries, last - first)
            sums(*words, *rows, own, stride, out + first * stride, width, halo, split)

        return by_rows, cuts
