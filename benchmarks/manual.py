"""The manual's code, for the checks that run it."""

from __future__ import annotations

import re
from pathlib import Path


def code_of(page: Path) -> list[str]:
    """Its blocks of Python. Each may use what the earlier ones have made."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
