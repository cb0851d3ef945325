"""Build a wheel, install it outside the checkout, and run the README's example on it."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

root = Path(__file__).resolve().parents[1]
example = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.S)[0]

with tempfile.TemporaryDirectory() as folder:

    def python(*args: object) -> None:
        subprocess.run([sys.executable, *map(str, args)], cwd=folder, check=True)

    python("-m", "pip", "wheel", "-q", "--no-deps", root)
    (wheel,) = Path(folder).glob("*.whl")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", ".", wheel)
    if not Path(folder, "dask_distspmm", "py.typed").exists():
        sys.exit("the wheel lacks py.typed")
    # With -c, the working directory comes before the checkout's editable install.
    python("-c", f"{example}\nassert not dsp.__file__.startswith({str(root)!r})")
print("The README's example runs from the wheel.")
