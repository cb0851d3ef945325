"""Run a command under a time limit, for the scripts that run many of them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import IO

ROOT = Path(__file__).parents[1]


def run_limited(command: list[str], seconds: float, output: IO[str]) -> str:
    """Returns "passed", "FAILED" or "TIMED OUT". Leaves none of its processes behind."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
    )
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
