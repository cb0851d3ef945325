"""Match the cells of a field, or of a target, with those that a file of weights lists.

Cells are matched by their centres. The usual differences in order are tried first, since
each takes only one pass: none at all, swapped dimensions, a reversed dimension, and
longitudes that start elsewhere. Any other order is found with a k-d tree.

Here "given" refers to the user's data or target, and "listed" to the file of weights.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import dask
import numpy as np

from dask_distspmm.grids.grid_variables import AXES, Variables, positions, units_of
from dask_distspmm.io.weights import Grid

Sizes = Mapping[Hashable, int]
#: Centres agree within this share of a cell's width, since files round them to a few
#: decimals. In degrees, that is at least float32's rounding of 360, and at most 0.01.
_SHARE_OF_CELL, _LEAST_TOLERANCE, _MOST_TOLERANCE = 0.02, 5e-5, 0.01
#: So many cells are compared first, which rules out most wrong orders.
_SAMPLE = 1000


class _Coordinate(NamedTuple):
    name: Hashable
    #: 0 for a latitude and 1 for a longitude.
    axis: int
    #: It has all of the grid's dimensions, with length one along those where it doesn't
    #: vary.
    values: np.ndarray
    units: str


class _Comparison(NamedTuple):
    """A given latitude, longitude or both, beside the file's. All are in degrees."""

    given: tuple[_Coordinate, ...]
    listed: tuple[np.ndarray, np.ndarray]
    tolerance: float
    #: The shape of the given grid, and that of the file's grid if the file states it.
    shape: tuple[int, ...]
    listed_shape: tuple[int, ...] | None

    def agrees(self, cells: np.ndarray | None) -> bool:
        """Whether the file lists the given cells in the order ``cells``.

        None stands for the order that they have.
        """
        if cells is not None:
            step = cells.size // _SAMPLE + 1
            some = cells.flat[::step]
            for x in self.given:
                values = np.broadcast_to(x.values, self.shape).flat[some]
                if self.differs(x, values, self.listed[x.axis][::step]).any():
                    return False
        return not any(self.wrong(x, cells).any() for x in self.given)

    def wrong(self, x: _Coordinate, cells: np.ndarray | None) -> np.ndarray:
        """A mask of the cells at which coordinate ``x`` differs from the file's."""
        if cells is None:
            return self.differs(x, x.values, self.listed[x.axis].reshape(self.shape))
        return self.differs(x, self.flat(x)[cells.ravel()], self.listed[x.axis])

    def flat(self, x: _Coordinate) -> np.ndarray:
        return np.broadcast_to(x.values, self.shape).ravel()

    def differs(self, x: _Coordinate, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Where two sets of angles differ. NaN, a masked cell, agrees with anything."""
        gaps = a - b
        if x.axis:
            gaps -= 360 * np.rint(gaps / 360)
        return np.abs(gaps, out=gaps) > self.tolerance


def cell_numbers(
    grid: Grid, variables: Variables, sizes: Sizes, old_or_new: str
) -> np.ndarray | None:
    """The number in the weights of each cell of a grid, or None if the orders agree.

    The grid has the dimensions ``sizes``, and its latitudes and longitudes may be among
    ``variables``. If it isn't the file's ``grid``, a `ValueError` calls it "old" or
    "new", as ``old_or_new`` says.
    """
    shape, refusal = tuple(sizes.values()), None
    if grid.lat is not None and all(shape):
        named = list(_comparisons(grid, shape, _lat_lon_coordinates(variables, sizes)))
        # A dimension's own coordinate may be anything, so it counts only if it agrees.
        comparisons = named or [
            *_comparisons(grid, shape, _dimension_coordinates(variables, sizes))
        ]
        if _shapes_agree(grid.shape, shape) and any(
            x.agrees(None) for x in comparisons
        ):
            return None
        for orders in (_usual_orders, _searched_order):
            for comparison in comparisons:
                for cells in filter(comparison.agrees, orders(comparison)):
                    return _inverse(cells.ravel())
        refusal = _describe_mismatch(named[0]) if named else None
    if not refusal and not _shapes_agree(grid.shape, shape):
        refusal = f"has the shape {grid.shape}, slowest dimension first. " + (
            "Pass dims= in that order"
            if old_or_new == "old"
            else "Give the target that order"
        )
    if refusal:
        raise ValueError(
            f"the {old_or_new} grid {dict(sizes)} isn't that of the weights, "
            f"whose file {refusal}"
        )
    return None


def _shapes_agree(listed_shape: tuple[int, ...] | None, shape: tuple[int, ...]) -> bool:
    """Whether two shapes may be one grid's. One of them may be flattened."""
    listed, given = ([n for n in own if n > 1] for own in (listed_shape or (), shape))
    return len(listed) != len(given) or listed == given


def _lat_lon_coordinates(
    variables: Variables, sizes: Sizes
) -> list[tuple[_Coordinate, ...]]:
    """Every pair of a latitude and a longitude, since a staggered grid has several."""
    found = [
        {
            name: x.isel({dim: 0 for dim in x.dims if dim not in sizes})  # such as time
            for name in positions(variables, axis)
            if set((x := variables[name]).dims) & set(sizes) and x.size
        }
        for axis in AXES
    ]
    (loaded,) = dask.compute(found)
    coordinates = [
        [_coordinate(name, axis, own, sizes) for name in own]
        for axis, own in enumerate(loaded)
        if own
    ]
    return list(itertools.product(*coordinates)) if coordinates else []


def _dimension_coordinates(
    variables: Variables, sizes: Sizes
) -> list[tuple[_Coordinate, ...]]:
    """Every pair of the dimensions' own coordinates, read as latitude and longitude."""
    dims = [d for d in sizes if d in variables and variables[d].dtype.kind in "iuf"]
    return [
        tuple(_coordinate(dim, axis, variables, sizes) for axis, dim in enumerate(pair))
        for pair in itertools.permutations(dims, 2)
    ]


def _coordinate(
    name: Hashable, axis: int, variables: Variables, sizes: Sizes
) -> _Coordinate:
    variable = variables[name]
    values = np.array(variable.set_dims(tuple(sizes)).values, "f8")
    values[~(abs(values) < 1000)] = np.nan  # a fill value
    return _Coordinate(name, axis, values, units_of(variable))


def _comparisons(
    grid: Grid, shape: tuple[int, ...], sets: list[tuple[_Coordinate, ...]]
) -> Iterator[_Comparison]:
    """A comparison for each set of coordinates, and each possible reading of the units."""
    assert grid.lat is not None
    assert grid.lon is not None
    for factor in _to_degrees(grid.units.lower(), grid.lat, grid.lon) if sets else ():
        lat, lon = (x if factor == 1 else x * factor for x in (grid.lat, grid.lon))
        tolerance = _tolerance(lat, lon)
        for given in sets:
            for own in _to_degrees(given[0].units, *(x.values for x in given)):
                degrees = tuple(x._replace(values=x.values * own) for x in given)
                if not any(np.isnan(x.values).all() for x in degrees):
                    yield _Comparison(degrees, (lat, lon), tolerance, shape, grid.shape)


def _to_degrees(units: str, *angles: np.ndarray) -> list[float]:
    """The possible factors from these ``units`` to degrees. For metres there are none."""
    if units.strip():
        return [1] * ("deg" in units) or [180 / math.pi] * ("rad" in units)
    is_small = not any((abs(x) > 2.001 * math.pi).any() for x in angles)
    return [1, 180 / math.pi] if is_small else [1]


def _tolerance(lat: np.ndarray, lon: np.ndarray) -> float:
    """The degrees within which two centres agree, from an estimate of a cell's width.

    A cell is no wider than the step to the next one, nor than its share of the grid's
    extent.
    """
    step = len(lat) // _SAMPLE + 1
    steps = np.maximum(*(abs(x[1::step] - x[:-1:step]) for x in (lat, lon)))
    if not len(steps := steps[steps > 0]):
        return _LEAST_TOLERANCE
    extent = max(np.nanmax(x) - np.nanmin(x) for x in (lat, lon))
    width = min(float(np.median(steps)), extent / math.sqrt(len(lat)))
    return min(max(_SHARE_OF_CELL * width, _LEAST_TOLERANCE), _MOST_TOLERANCE)


def _usual_orders(comparison: _Comparison) -> Iterator[np.ndarray]:
    """The orders that swap or reverse dimensions, and that roll the longitudes."""
    own = np.arange(math.prod(comparison.shape)).reshape(comparison.shape)
    for axes in itertools.permutations(range(own.ndim)):
        if not _shapes_agree(
            comparison.listed_shape, (turned := own.transpose(axes)).shape
        ):
            continue
        for steps in itertools.product((1, -1), repeat=own.ndim):
            cells = turned[tuple(slice(None, None, step) for step in steps)]
            yield cells
            if shift := _shift(comparison, cells):
                yield np.roll(cells, shift, -1)


def _shift(comparison: _Comparison, cells: np.ndarray) -> int:
    """How far to roll the last axis so that a middle cell gets the file's longitude."""
    lon, listed = comparison.given[-1], comparison.listed[1]
    if not lon.axis:
        return 0
    known = np.flatnonzero(~np.isnan(listed))
    *row, place = np.unravel_index(anchor := known[len(known) // 2], cells.shape)
    values = np.broadcast_to(lon.values, comparison.shape).flat[cells[*row]]
    found = ~comparison.differs(lon, values, listed[anchor]) & ~np.isnan(values)
    return int(place - found.argmax()) if found.any() else 0


def _searched_order(comparison: _Comparison) -> Iterator[np.ndarray]:
    """Match each of the file's cells to the nearest given cell, if that is one-to-one."""
    from scipy.spatial import KDTree  # loaded on demand

    if len(comparison.given) < 2:
        return
    given = np.column_stack([comparison.flat(x) for x in comparison.given])
    listed = np.column_stack(comparison.listed)
    free, known = (np.flatnonzero(~np.isnan(x).any(axis=1)) for x in (given, listed))
    # A tiny negative number modulo 360 is 360, hence twice.
    tree = KDTree(given[free] % 360 % 360, balanced_tree=False, boxsize=360)
    _, nearest = tree.query(
        listed[known] % 360, p=np.inf, distance_upper_bound=comparison.tolerance
    )
    if nearest.max() < len(free) and np.bincount(nearest).max() == 1:
        cells, left = np.full(len(given), -1), np.ones(len(given), bool)
        cells[known] = free[nearest]
        left[free[nearest]] = False
        cells[cells < 0] = np.flatnonzero(left)  # masked, so without weights
        yield cells


def _describe_mismatch(comparison: _Comparison) -> str | None:
    """The end of an error message that names a cell that differs; None if none does.

    It speaks of the coordinate whose values are farthest from the file's, once both are
    sorted.
    """
    wrong = [(x, comparison.wrong(x, None).ravel()) for x in comparison.given]
    if not (wrong := [(x, cells) for x, cells in wrong if cells.any()]):
        return None
    x, cells = max(wrong, key=lambda pair: _mean_gap(pair[0], comparison))
    cell, names = int(cells.argmax()), [x.name for x in comparison.given]
    return (
        f"gives cell {cell} the {AXES[x.axis]} {comparison.listed[x.axis][cell]:.6g}, "
        f"where {x.name!r} has {comparison.flat(x)[cell]:.6g}, and no other order of "
        f"the cells fits. Use weights that were made for this grid; or, if {names} aren't "
        "the cells' centres, assign those that are"
    )


def _mean_gap(x: _Coordinate, comparison: _Comparison) -> float:
    a, b = (np.sort(v % 360) for v in (comparison.flat(x), comparison.listed[x.axis]))
    return float(np.nan_to_num(abs(a - b)).mean())


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse
