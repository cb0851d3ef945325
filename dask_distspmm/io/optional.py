"""Libraries that only some formats need, imported when they are first used."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}: install it with `pip install {module}`, "
            "on the workers too"
        ) from error
