"""A block that a loop multiplies in every hop, with its setup done only once."""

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

#: Takes the addresses of the rank's own rows, its halo and the result, and a range of
#: rows.
_Kernel = Callable[[int, int, int, int, int], None]


class Repeated:
    """A block on the host whose columns number a rank's own rows of B, then its halo.

    The first product uses the block as CSR. The second converts it to `Panels`, if they
    pay.
    """

    def __init__(
        self, block: Block, team: Team | None, dtype: np.dtype[Any], width: int
    ) -> None:
        """Operands must have this ``dtype``, and a width with the same `form_for`."""
        block = replace(block, data=block.data.astype(dtype, copy=False))
        self.form: _Rows | Panels = _Rows(block, team)
        #: Panels mostly take fewer bytes, and for the shortest rows about a third more.
        self.shape, self.nbytes = block.shape, block.nbytes
        #: None once the choice between CSR and panels has been made.
        self.rule: Rule | None = self.form_for(dtype, width)
        self.team, self.is_used = team, False

    @staticmethod
    def form_for(dtype: np.dtype[Any], width: int) -> Rule:
        """A key that is equal for the widths that one `Repeated` can serve."""
        return rule_for(width * dtype.itemsize)

    def times(
        self,
        own: np.ndarray,
        out: np.ndarray,
        accumulate: bool = False,
        halo: np.ndarray | None = None,
    ) -> None:
        """Multiply by ``own`` stacked on ``halo``, and set or add to ``out``.

        The arrays must be in C order, of one dtype and of matching shapes. This is
        unchecked.
        """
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
    """A block kept as CSR, with the tuned kernel for each kind of call cached."""

    def __init__(self, block: Block, team: Team | None) -> None:
        self.block, self.team = block, team
        self.kernels: dict[Any, tuple[_Kernel, list[int]]] = {}

    def times(
        self, own: int, halo: int, split: int, out: np.ndarray, accumulate: bool
    ) -> None:
        """``own`` and ``halo`` are the addresses that a row 0 would have: see `Entries`."""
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
