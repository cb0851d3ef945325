"""Regridding weights in NetCDF, from ESMF and xESMF, or from SCRIP and CDO.

Both list, counting from 1, a target cell, a source cell and a weight for each link.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_distspmm.io import entries
from dask_distspmm.io.entries import Entries, Rules, Source
from dask_distspmm.io.hierarchy import Element
from dask_distspmm.io.location import Location, damaged, naming_damage
from dask_distspmm.io.sizes import MOST_GIVEN, Shape, check_entries, settled_shape
from dask_distspmm.kernels.checks import computing_dtype
from dask_distspmm.run.cluster.state import cluster_state

#: The variables of the links, and the dimensions of the matrix.
_CONVENTIONS = {
    ("row", "col", "S"): ("n_b", "n_a"),
    ("dst_address", "src_address", "remap_matrix"): ("dst_grid_size", "src_grid_size"),
}


def variables_of(file: Any) -> tuple[str, str, str] | None:
    return next((v for v in _CONVENTIONS if all(name in file for name in v)), None)


@contextlib.contextmanager
def _opened(file: Location, classic: bool) -> Iterator[tuple[Any, Any, str]]:
    """The variables, the lengths of the dimensions, and the method."""
    if not classic:
        with Element(file, False).open() as root:
            names = (name for pair in _CONVENTIONS.values() for name in pair)
            lengths = {name: len(root[name]) for name in names if name in root}
            yield root, lengths, str(root.attrs.get("map_method"))
        return
    from scipy.io import netcdf_file

    with file.open() as raw, naming_damage(file):
        if raw.read(4) == b"CDF\x05":
            raise ValueError(
                f"{file} is in NetCDF's CDF-5 format, which can't be read: convert it "
                "with `nccopy -k netCDF-4`"
            )
        raw.seek(0)
        try:
            nc = netcdf_file(file.path if file.is_local else raw, mmap=file.is_local)
        except MemoryError:
            raise damaged(file, "its header claims more than it can hold") from None
        try:
            variables = {name: variable.data for name, variable in nc.variables.items()}
            yield variables, nc.dimensions, str(getattr(nc, "map_method", ""))
        finally:
            # It warns that views of the file remain. Only copies are kept of them.
            nc.variables.clear()
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                nc.close()


def read_weights(
    file: Location, classic: bool, weight: Any, shape: Shape | None, chunks: str | int
) -> da.Array:
    with _opened(file, classic) as (variables, lengths, method):
        if not (names := variables_of(variables)):
            raise ValueError(
                f"{file} is not a file of ESMF or SCRIP weights: it has neither the "
                f"variables {' nor '.join(map(str, _CONVENTIONS))}"
            )
        if "largest area" in method.lower():
            raise ValueError(
                f"{file} is for the method 'largest area fraction', which is no matrix "
                "product: apply it with `cdo remap`"
            )
        shapes = [variables[name].shape for name in names]
        if len(shapes[2]) not in (1, 2) or not shapes[0] == shapes[1] == shapes[2][:1]:
            raise damaged(file, f"{', '.join(names)} have the shapes {shapes}")
        dtype = computing_dtype(variables[names[2]].dtype)
        if all(claimed := [lengths.get(name) for name in _CONVENTIONS[names]]):
            shape = settled_shape(file, claimed, shape)
    count, each = (*shapes[2], 1)[:2]
    weight = 0 if weight == "auto" and each == 1 else weight
    if not isinstance(weight, int) or not 0 <= weight < each:
        raise ValueError(
            f"{file} has {each} weights for each link, of which any but the first are for "
            "the field's gradients: pass weight=0 for the matrix of the first, which for "
            f"a conservative method is of first order, or a number up to {each - 1}"
        )
    check_entries(file, count, file.size or np.inf)
    step = entries.piece_bytes(cluster_state()) // entries.ENTRY_BYTES
    pieces = [
        Task(None, _piece, file, classic, slice(start, start + step), weight, shape)
        for start in range(0, count, step)
    ]
    is_small = count * entries.ENTRY_BYTES < entries.SMALL_BYTES
    token = tokenize(repr(file), shape, step, weight)
    source = Source(Rules(str(file), dtype), token, pieces, is_small=is_small)
    return source.array(shape, chunks, square=False)


def _piece(
    file: Location, classic: bool, span: slice, weight: int, shape: Shape | None
) -> list[Entries]:
    with _opened(file, classic) as (variables, *_):
        names = variables_of(variables) or ()
        rows, columns, values = (np.array(variables[name][span]) for name in names)
        most = shape or (MOST_GIVEN, MOST_GIVEN)
        for name, index, length in zip(names, (rows, columns), most, strict=False):
            if (wrong := (index < 1) | (index > length) | (index % 1 != 0)).any():
                at = int(wrong.argmax())
                raise ValueError(
                    f"in {file}, {name}[{span.start + at}] is {index[at]}, which is out "
                    f"of range: it must be a whole number from 1 to {length}"
                )
    values = values.reshape(len(rows), -1)[:, weight]
    values = values.astype(computing_dtype(values.dtype))
    return [Entries.of(rows - 1, columns - 1, values)]
