"""Install Tercel into ./.venv and run it: `python3 bootstrap.py demo`, or `python3 bootstrap.py test`.

Further arguments go to `tercel demo` or to pytest.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ACTIONS = {"demo": (".", ["tercel", "demo"]), "test": (".[dev]", ["pytest"])}


def main(action: str = "", *arguments: str) -> int:
    if action not in ACTIONS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Tercel needs Python 3.11 or later.")
    package, module = ACTIONS[action]
    python = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    print("Installing into .venv; the first time, PyTorch is a large download.", file=sys.stderr)
    exit_status = subprocess.call([python, "-m", "pip", "install", "--quiet", "--editable", package], cwd=ROOT)
    return exit_status or subprocess.call([python, "-m", *module, *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
