"""Where the suite's chunks are: on the host, on the strict double of a GPU, or on a GPU.

One process has one backend, since the double is imported under CuPy's name.
"""

import os
import sys
from pathlib import Path

NAMES = ("cpu", "double", "gpu")
DOUBLE = Path(__file__).parent / "double"
current = "cpu"


def use(name):
    """Must come before Dask is imported, which imports CuPy if it can."""
    global current
    current = name
    if name == "double":
        loaded = Path(getattr(sys.modules.get("cupy"), "__file__", DOUBLE))
        assert loaded.is_relative_to(DOUBLE), "a pytest plugin has imported CuPy"
        sys.path.insert(0, str(DOUBLE))
        paths = [str(DOUBLE), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
