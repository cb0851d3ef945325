"""Print, for pip, the lowest version that the package allows of each of its libraries.

PyTorch and the GPU's libraries are left out, since they take gigabytes.
"""

import re
import tomllib
from pathlib import Path

text = (Path(__file__).resolve().parents[1] / "pyproject.toml").read_text()
project = tomllib.loads(text)["project"]
extras = (
    project["optional-dependencies"][name]
    for name in ("io", "reorder", "amg", "dashboard", "plot")
)
for requirement in sum(extras, project["dependencies"]):
    if found := re.fullmatch(r"([\w-]+)(?:\[.*\])?>=(.+)", requirement):
        print(*found.groups(), sep="==")
