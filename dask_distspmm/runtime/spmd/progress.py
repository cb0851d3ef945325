"""One line on standard error that says how a long call is getting on."""

from __future__ import annotations

import sys
import time

from dask_distspmm.runtime.resources import is_on

#: Seconds before the first word, and between words: in place, and in a log.
QUIET, _IN_PLACE, _LOGGED = 3.0, 0.25, 10.0


class Progress:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.due = self.began + QUIET if is_on("progress") else float("inf")
        self.in_place = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.width = 0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.in_place and self.width:  # the line would soon be out of date
            print(end="\r" + " " * self.width + "\r", file=sys.stderr, flush=True)
        elif self.width and error is None:  # or a log would seem to stop halfway
            seconds = time.monotonic() - self.began
            print(f"[{seconds:.0f} s] done", file=sys.stderr, flush=True)

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def show(self, text: str) -> None:
        if not text or not self.is_due():
            return
        now = time.monotonic()
        self.due = now + (_IN_PLACE if self.in_place else _LOGGED)
        printable = "".join(c if c.isprintable() else " " for c in text)
        line = f"[{now - self.began:.0f} s] {printable}"
        self.width = max(self.width, len(line))
        line = "\r" + line.ljust(self.width) if self.in_place else line + "\n"
        print(end=line, file=sys.stderr, flush=True)
