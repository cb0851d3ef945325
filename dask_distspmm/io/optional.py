"""Libraries that only some formats need, imported when they are first used."""

from __future__ import annotations

import contextlib
import importlib
import threading
from typing import Any

#: Python 3.11 can raise `SystemError` if two threads are in `ast.parse` at once.
parsing_python = threading.Lock()


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}: install it with `pip install {module}`, "
            "on the workers too"
        ) from error


class ImportsOnArrival:
    """Base class of a task's argument: unpickling it imports the task's library.

    Otherwise the task's thread might be importing a package while the worker unpickles
    another task that names one of its modules, and then both imports can fail.
    """

    def library(self) -> str:
        return "zarr"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with contextlib.suppress(ImportError):  # the task will say what to install
            importlib.import_module(self.library())
