"""Which of a dataset's variables describe its grid, by CF attributes and usual names."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

#: xarray's ``Variable`` objects, by name.
Variables = Mapping[Hashable, Any]
AXES = ("latitude", "longitude")

# The usual names, of CMIP, NEMO, MOM, POP, ROMS, WRF, MPAS, ICON, SCRIP and xESMF.
_POINT = r"(_?(cell|rho|psi|centers?|[tuvfcm]))?"
_PREFIX = r"(nav_|grid_|grid_center_|geo|[xtuvc])?"
_NAMES = {
    "latitude": re.compile(rf"{_PREFIX}lat(itude)?s?{_POINT}|gphi[tuvf]|yc"),
    "longitude": re.compile(rf"{_PREFIX}lon(g|gitude)?s?{_POINT}|glam[tuvf]|xc"),
}
_UNITS = {
    "latitude": re.compile(r"degrees?[_ ]?n(orth)?"),
    "longitude": re.compile(r"degrees?[_ ]?e(ast)?"),
}
_CORNERS = r"(b|bnds|bounds|vertices|verts|corners?)"
_BOUNDS = re.compile(
    rf"{_PREFIX}(lat|lon)(g?itude)?_{_CORNERS}|(grid_)?{_CORNERS}_(nav_)?(lat|lon).*|[xy]v"
)
#: The names of variables that hold cells' sizes, masks and neighbours.
_MEASURES = re.compile(
    r"(grid|cell|gridcell)_?areas?|area_?(cell[aor]?|[tuv])|[tu]area|d[xy][tu]|e[12][tuvf]"
    r"|(grid_i?|land_?|sea_?|ocean_?|land_?sea_?|[ituvf])mask|mask_(rho|psi|[uv])"
    r"|.*_(bnds|bounds)|area_?weights?|[xyz]cell|(cells|n?edges|vertices)oncell"
)
#: These describe the grid only if they vary along nothing else. Otherwise they are fields.
_STATIC_MEASURES = ("area", "mask", "wet", "dx", "dy")
_STANDARD_NAMES = {
    *("cell_area", "land_binary_mask", "sea_binary_mask", "grid_latitude"),
    *("grid_longitude", "projection_x_coordinate", "projection_y_coordinate"),
}
#: Attributes whose values name other variables.
_REFERENCES = ("bounds", "cell_measures", "coordinates", "grid_mapping", "mesh")
_GRID_ATTRIBUTES = (
    *("cell_measures", "coordinates", "grid_mapping", "mesh", "CDI_grid_type"),
    *("CDI_grid_num_LPE", "number_of_grid_in_reference"),
)


def positions(variables: Variables, axis: str) -> list[Hashable]:
    """The variables that may hold the cells' latitudes or longitudes, likeliest first."""
    corners = _referred_to(variables.values(), "bounds")
    found = [
        name
        for name, x in variables.items()
        if _is_position(name, x, axis)
        and x.dtype.kind in "iuf"
        and re.match("deg|rad|$", units_of(x))
        and not (name in corners or _BOUNDS.fullmatch(str(name).lower()))
    ]
    return sorted(found, key=lambda name: name not in (axis, axis[:3]))


def units_of(variable: Any) -> str:
    return str(variable.attrs.get("units", "")).strip().lower()


def descriptions(variables: Variables, dims: Collection[Hashable]) -> set[Hashable]:
    """The names of the variables that describe the grid along ``dims``."""
    on_grid = {n: x for n, x in variables.items() if set(x.dims) & set(dims)}
    referred = _referred_to(on_grid.values(), *_REFERENCES) & set(on_grid)
    referred |= _referred_to(on_grid.values(), "grid_mapping", "mesh")

    used = {dim for x in on_grid.values() for dim in x.dims}

    def describes(name: Hashable, x: Any) -> bool:
        word = str(name).lower()
        if name in referred or "grid_mapping_name" in x.attrs:
            return True
        if name not in on_grid:  # corners may have dimensions of their own
            return bool(_BOUNDS.fullmatch(word)) and not used & set(x.dims)
        return bool(
            any(_is_position(name, x, axis) for axis in AXES)
            or str(x.attrs.get("standard_name")) in _STANDARD_NAMES
            or "cf_role" in x.attrs
            or _BOUNDS.fullmatch(word)
            or _MEASURES.fullmatch(word)
            or (word in _STATIC_MEASURES and _is_static(x, dims))
        )

    return {name for name, x in variables.items() if describes(name, x)}


def field_attributes(variable: Any) -> dict[Hashable, Any]:
    """The attributes of a field that stay true on another grid."""
    return {k: v for k, v in variable.attrs.items() if k not in _GRID_ATTRIBUTES}


def _is_position(name: Hashable, variable: Any, axis: str) -> bool:
    standard_name = str(variable.attrs.get("standard_name"))
    if standard_name in (*AXES, *_STANDARD_NAMES):
        return standard_name == axis
    return bool(
        _UNITS[axis].fullmatch(units_of(variable))
        or _NAMES[axis].fullmatch(str(name).lower())
        or str(variable.attrs.get("long_name")).lower() == axis
    )


def _is_static(variable: Any, dims: Collection[Hashable]) -> bool:
    return all(dim in dims or n == 1 for dim, n in variable.sizes.items())


def _referred_to(variables: Collection[Any], *attributes: str) -> set[Hashable]:
    """The variable names that these ``attributes`` of the ``variables`` mention.

    xarray may keep the attributes in the encoding. A word that ends in a colon is a role,
    as in "area: areacella".
    """
    values = (
        str(notes.get(attribute) or "")
        for x in variables
        for notes in (x.attrs, x.encoding)
        for attribute in attributes
    )
    return {word for value in values for word in value.split() if word[-1] != ":"}
