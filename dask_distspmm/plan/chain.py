"""The selector for a chain of products."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ChainWishes:
    """The options that only a chain obeys."""

    fuse: bool | str = "auto"
    copies: int | str = "auto"
    order: str = "auto"
