"""Run a command where only loopback exists: UCX listens on every interface there is."""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
import sys

#: Settings that make UCX reliable between processes on one machine. UCX's progress mode
#: stays at its default, as users have it.
UCX_ENVIRONMENT = {
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_TCP_CM_REUSEADDR": "y",
    "UCXPY_CONNECT_TIMEOUT": "120",  # in that mode every process spins, so all are slow
}
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


@functools.cache
def isolator() -> tuple[str, ...] | None:
    """The prefix that runs a command in a new network namespace, or None if none can."""
    flags = "-n" if os.geteuid() == 0 else "-rn"
    prefix = ("unshare", flags, sys.executable, __file__)
    if not shutil.which("unshare"):
        return None
    trial = subprocess.run([*prefix, "true"], capture_output=True)
    return None if trial.returncode else prefix


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
