"""The kernels for NumPy chunks.

The product's kernels are generated as LLVM IR, and the others are written for Numba. A
module is imported when one of its names is first used, so a plain product needs no Numba.

The product is spread over these modules:

- `spmm` is the entry point. It finds B's rows with `directory`, and feeds their
  addresses through `lookup` to the inner loop in `sums`. `tuning` sets its options.
- `filters` and `long_rows` are faster paths for special blocks.
- `repeated` (in loops) and `reuse` (in lazy products) convert a block that is multiplied
  again to `panels`, with the help of `slices`, `inspection` and `panel_sums`.
- `codegen` and `vectors` write the IR, `native` compiles it, and `disk_cache` keeps it.
"""

import importlib
from typing import Any

from dask_distspmm.kernels import compile_time

_NAMES = {
    "blocks": ["to_block"],
    "memory": ["empty"],
    "teams": ["Team"],
    "cpu.arrays": ["meta", "occupied_rows", "row_numbers", "synchronize"],
    "cpu.barrier": ["DISAGREED", "SLOT_BYTES", "arrive"],
    "cpu.bases": ["inner_products", "subtract_parts"],
    "cpu.bfloat16": ["narrow", "widen"],
    "cpu.cg": ["column_dots", "step_direction", "step_residual"],
    "cpu.extremes": ["extreme_gradients"],
    "cpu.gmres": ["basis_dots", "extend_bases"],
    "cpu.lsqr": ["add_column_squares", "advance", "recur", "recur_weighted"],
    "cpu.union_find": [
        "forest_of",
        "join_forests",
        "join_pairs",
        "join_rows",
        "number_sets",
    ],
    "cpu.merge": ["merged"],
    "cpu.multigrid": ["smooth", "weigh_rows"],
    "cpu.packing": ["Terms", "add_rows", "pack", "rows_needed_by", "take_rows"],
    "cpu.gram": ["add_pairs"],
    "cpu.paths": [
        "by_owner",
        "entries_at",
        "reach_lost",
        "VERTEX_COST",
        "reset",
        "settle",
    ],
    "cpu.spmm": ["multiply"],
    "cpu.priority_queue": ["QUEUE_SLACK"],
    "cpu.repeated": ["Repeated"],
    "cpu.sddmm": ["sample"],
    "cpu.topk": ["top_of_rows"],
    "cpu.row_softmax": ["softmax"],
    "cpu.totals": ["column_spreads", "line_sums"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with compile_time.timed():
        module = importlib.import_module(f"dask_distspmm.kernels.{_MODULES[name]}")
    return globals().setdefault(name, getattr(module, name))
