"""A block of a loop, with all that can be worked out once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dask_distspmm.kernels.blocks import Block
from dask_distspmm.kernels.cpu.panels import Panels, panels_of
from dask_distspmm.kernels.cpu.sums import row_sums
from dask_distspmm.kernels.cpu.tuning import tuned
from dask_distspmm.kernels.forms import Rule, rule_for
from dask_distspmm.kernels.memory import address
from dask_distspmm.kernels.teams import Team, cuts_for, in_slices

#: Of the addresses of own rows, the halo and the result, then a range of rows.
_Kernel = Callable[[int, int, int, int, int], None]


class Repeated:
    """The block is on the host. Its columns number a rank's own rows, then its halo.

    The first product takes it as it is. The second makes `Panels` of it, if they suit it.
    """

    def __init__(
        self, block: Block, team: Team | None, dtype: np.dtype[Any], width: int
    ) -> None:
        """For operands of this ``dtype``, and of any width that has the same `form_for`."""
        block = replace(block, data=block.data.astype(dtype, copy=False))
        self.form: _Rows | Panels = _Rows(block, team)
        #: Panels mostly take fewer bytes, and for the shortest rows about a third more.
        self.shape, self.nbytes = block.shape, block.nbytes
        #: None once the form is settled.
        self.rule: Rule | None = self.form_for(dtype, width)
        self.team, self.is_used = team, False

    @staticmethod
    def form_for(dtype: np.dtype[Any], width: int) -> Rule:
        return rule_for(width * dtype.itemsize)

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
        form, base, rule = self.form, address(own), self.rule
        beyond = 0 if halo is None else address(halo) - own.nbytes
        if rule and self.is_used and isinstance(form, _Rows):
            self.form = form = panels_of(form.block, rule, self.team) or form
            self.rule = None
        self.is_used = True
        if isinstance(form, _Rows):
            return form.times(base, beyond, len(own), out, accumulate)
        stride = out.nbytes // len(out)
        stretches = (len(own), base, stride, self.shape[1], beyond, stride)
        return form.times(stretches, out.dtype, out, accumulate, self.team)


class _Rows:
    def __init__(self, block: Block, team: Team | None) -> None:
        self.block, self.team = block, team
        self.kernels: dict[Any, tuple[_Kernel, list[int]]] = {}

    def times(
        self, own: int, halo: int, split: int, out: np.ndarray, accumulate: bool
    ) -> None:
        """``own`` and ``halo`` are the addresses of a row 0, as in `row_sums`."""
        target = address(out)
        case = (split, out.shape, accumulate, target % 64)
        if (found := self.kernels.get(case)) is None:
            found = self.kernels[case] = self._kernel(split, out, accumulate)
        kernel, cuts = found
        in_slices(functools.partial(kernel, own, halo, target), cuts, self.team)

    def _kernel(
        self, split: int, out: np.ndarray, accumulate: bool
    ) -> tuple[_Kernel, list[int]]:
        block, width, dtype = self.block, out[0].size, out.dtype
        stride, index = width * dtype.itemsize, block.indices.dtype
        size, has_halo = block.shape[1] * stride, split < block.shape[1]
        sums = row_sums(index, dtype, dtype, has_halo=has_halo)
        words = tuned(block, dtype, size, None, out, accumulate, reused=True).words()
        indptr = block.indptr.ctypes.data
        entries = (block.indices.ctypes.data, block.data.ctypes.data)

        def by_rows(own: int, halo: int, out: int, first: int, last: int) -> None:
            rows = (indptr + first * index.itemsize, *entries, last - first)
            sums(*words, *rows, own, stride, out + first * stride, width, halo, split)

        return by_rows, cuts_for(block, stride, self.team)
