"""The vector arithmetic of a V-cycle."""

from __future__ import annotations

from typing import Any


def weigh_rows(out: Any, B: Any, weights: Any) -> None:
    out[...] = weights[:, None] * B


def smooth(X: Any, B: Any, Q: Any, weights: Any) -> None:
    X += weights[:, None] * (B - Q)
