"""Options: keywords of `matmul`, and keys under ``distspmm.`` in `dask.config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import dask.config
import yaml

_CHOICES = {"granularity": ("auto", "coarse", "fine")}


def register_defaults() -> None:
    text = resources.files(__package__).joinpath("distspmm.yaml").read_text()
    dask.config.update_defaults(yaml.safe_load(text))


def rewrite_is_on() -> bool:
    value = dask.config.get("distspmm.rewrite", True)
    if value not in (True, False):
        raise ValueError(f"distspmm.rewrite must be True or False, not {value!r}")
    return bool(value)


@dataclass(frozen=True)
class Options:
    granularity: str = "auto"

    @classmethod
    def resolve(cls, keywords: Mapping[str, Any]) -> Options:
        """Keywords over configuration, both checked."""
        known = ", ".join(_CHOICES)
        for name in keywords:
            if name not in _CHOICES:
                raise TypeError(f"unknown option {name!r}: the options are {known}")
        values = {**dask.config.get("distspmm", {}), **keywords}
        values.pop("rewrite", None)
        for name, value in values.items():
            if name not in _CHOICES:
                raise ValueError(
                    f"unknown option distspmm.{name} in Dask's configuration: "
                    f"the options are rewrite, {known}"
                )
            if value not in _CHOICES[name]:
                raise ValueError(
                    f"{name} must be one of {_CHOICES[name]}, not {value!r}"
                )
        return cls(**values)
