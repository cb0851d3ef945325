"""Options: keywords of `matmul`, and keys under ``distspmm.`` in `dask.config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from numbers import Integral
from typing import Any

import dask.config
import numpy as np
import yaml

from dask_distspmm.plan.chain import ChainWishes
from dask_distspmm.plan.selector import Wishes
from dask_distspmm.runtime.cluster.topology import TopologyOption, parse
from dask_distspmm.runtime.configuration import configuration

_CHOICES: dict[str, tuple[Any, ...]] = {
    "placement": ("auto", "keep", "hsdma"),
    "granularity": ("auto", "coarse", "fine"),
    "stages": ("auto", 1, 2),
    "move": ("auto", "rows", "sums", "both"),
    "wire": ("exact", "bfloat16"),
    "order": ("auto", "keep", "metis"),
}
#: The options that take "auto" or a whole number, each with its maximum.
_COUNTS = {"steps": 1024, "copies": 1024}
_KEYWORDS = (*_CHOICES, *_COUNTS, "fuse", "topology")
_CONFIG_ONLY = ("rewrite", "shared-memory", "gpu-kernel", "progress", "memory")


def register_defaults() -> None:
    text = resources.files("dask_distspmm").joinpath("distspmm.yaml").read_text()
    dask.config.update_defaults(yaml.safe_load(text))


@dataclass(frozen=True)
class Options:
    wishes: Wishes
    topology: TopologyOption = None
    chain: ChainWishes = ChainWishes()  # noqa: RUF009

    @classmethod
    def resolve(cls, keywords: Mapping[str, Any]) -> Options:
        """Check the keywords and the configuration, and merge them. Keywords win."""
        known = ", ".join(_KEYWORDS)
        for name in keywords:
            if name not in _KEYWORDS:
                raise TypeError(f"unknown option {name!r}: the options are {known}")
        values = {}
        for name, value in {**configuration(), **keywords}.items():
            if name in _KEYWORDS:
                values[name] = _checked(name, value)
            elif name.replace("_", "-") not in _CONFIG_ONLY:
                raise ValueError(
                    f"unknown option distspmm.{name} in Dask's configuration: "
                    f"the options are {', '.join(_CONFIG_ONLY)}, {known}"
                )
        topology = values.pop("topology", None)
        chain = {k: values.pop(k) for k in vars(ChainWishes()) if k in values}
        return cls(Wishes(**values), topology, ChainWishes(**chain))

    def check_wire(self, dense: np.dtype[Any], result: np.dtype[Any]) -> None:
        types = {f"{dtype.kind}{dtype.itemsize}" for dtype in (dense, result)}
        if self.wishes.wire == "bfloat16" and types != {"f4"}:
            raise ValueError(
                f'wire="bfloat16" is for float32, but the dense operand is {dense} and '
                f'the result {result}: convert with .astype("float32"), or use "exact"'
            )


def _checked(name: str, value: Any) -> Any:
    if name == "topology":
        return parse(value)
    if name == "fuse":
        if not (isinstance(value, bool | str) and value in ("auto", True, False)):
            raise ValueError(f"fuse must be 'auto', True or False, not {value!r}")
        return value
    is_number = isinstance(value, Integral) and not isinstance(value, bool)
    plain = int(value) if is_number else value if isinstance(value, str) else None
    if name in _COUNTS:
        if plain != "auto" and not (is_number and 1 <= int(value) <= _COUNTS[name]):
            raise ValueError(
                f"{name} must be 'auto' or a whole number from 1 to {_COUNTS[name]}, "
                f"not {value!r}"
            )
    elif plain not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")
    return plain
