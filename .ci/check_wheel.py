"""Install from a wheel and from a git URL, and run the README's example on each.

The URL has what is committed, and the wheel what is in the folder.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.manual import code_of

root = Path(__file__).resolve().parents[1]
example = code_of(root / "README.md")[0]


def python(folder: str, *args: object) -> None:
    subprocess.run([sys.executable, *map(str, args)], cwd=folder, check=True)


def check(source: object, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        python(
            folder, "-m", "pip", "install", "-q", "--no-deps", "--target", ".", source
        )
        if not Path(folder, "dask_distspmm", "py.typed").exists():
            sys.exit(f"the install from {name} lacks py.typed")
        # With -c, the working directory comes before the checkout's editable install.
        is_installed = f"assert not dsp.__file__.startswith({str(root)!r})"
        python(folder, "-c", f"{example}\n{is_installed}")
    print(f"The README's example runs from {name}.")


with tempfile.TemporaryDirectory() as wheels:
    python(wheels, "-m", "pip", "wheel", "-q", "--no-deps", root)
    check(*Path(wheels).glob("*.whl"), "the wheel")
if (root / ".git").exists():
    check(f"git+{root.as_uri()}", "a git URL")
else:
    print("This folder is no git repository, so no install from its URL was tried.")
