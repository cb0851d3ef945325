"""Notice that a file has changed between being opened and being read."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stamp:
    """It is part of the keys too, so that a cluster never serves an older file's data."""

    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def check(self) -> None:
        if not self.path.exists():
            raise FileNotFoundError(
                f"{self.path} is gone, or is not on a file system that the workers share"
            )
        if Stamp.of(self.path) != self:
            raise ValueError(
                f"{self.path} has changed since it was opened: read it again"
            )
