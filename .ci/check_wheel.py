"""Install from a wheel and from a git URL, and run the README's example on each.

The wheel has what is in the folder, and the URL what is committed. Each is installed as
the README says, but into a temporary folder and without its dependencies, to be quick.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.manual import code_of

root = Path(__file__).resolve().parents[1]
example = code_of(root / "README.md")[0]
EXTRAS = "[io,dashboard]"
#: Follows the example. A script's own folder comes before any other install.
CHECKS = """
import pathlib
assert pathlib.Path(__file__).parent.samefile(pathlib.Path(dsp.__file__).parents[1])
assert abs(C - A.compute() @ B.compute()).max() < 1e-12
"""


def python(folder: str, *args: object) -> None:
    subprocess.run([sys.executable, *map(str, args)], cwd=folder, check=True)


def check(requirement: str, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        install = ("-m", "pip", "install", "-q", "--no-deps", "--target", ".")
        python(folder, *install, requirement)
        if not Path(folder, "dask_distspmm", "py.typed").exists():
            sys.exit(f"the install from {name} lacks py.typed")
        Path(folder, "example.py").write_text(example + CHECKS)
        python(folder, "example.py")
    print(f"The README's example runs from {name}.")


with tempfile.TemporaryDirectory() as wheels:
    python(wheels, "-m", "pip", "wheel", "-q", "--no-deps", root)
    (wheel,) = Path(wheels).glob("*.whl")
    check(f"{wheel}{EXTRAS}", "the wheel")
if (root / ".git").exists():
    # After "name @", an older pip refuses a URL that names no host.
    url = root.as_uri().replace("file://", "file://localhost", 1)
    check(f"dask-distspmm{EXTRAS} @ git+{url}", "a git URL")
else:
    print("This folder is no git repository, so no install from its URL was tried.")
