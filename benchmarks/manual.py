"""The manual's code, for the checks that run it."""

from __future__ import annotations

import re
from pathlib import Path


def code_of(page: Path) -> list[str]:
    """The page's blocks of Python. Each may use what the earlier ones have made."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def table_of(page: Path, heading: str) -> list[list[str]]:
    """The cells of each row of the table whose first column has this heading."""
    lines = page.read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [
        [x.strip() for x in line.split("|")[1:-1]] for line in lines.splitlines()[2:]
    ]
