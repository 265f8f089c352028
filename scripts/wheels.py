#!/usr/bin/env python3
"""Lets a machine with no network run the GPU tests, on the torch and numpy that it has.

`fill` downloads everything else into wheels/. `install FOLDER` makes a virtual environment from that, which
borrows this interpreter's packages and changes none of them.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "wheels"
REQUIREMENTS = WHEELS / "requirements.txt"
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_BORROWED = ("torch", "numpy")
_FOR_THE_TESTS = ("pytest", "pytest-timeout")
_FOR_PYTHON_3_10 = ("exceptiongroup", "tomli")  # pip reads the conditions on these for its own Python, not the target
_GLIBC = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_26", "manylinux_2_17", "manylinux2014", "manylinux2010")


def fill(pythons: list[str], machine: str) -> None:
    import tomllib

    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [need for need in needs if re.split(r"[^\w.-]", need)[0] not in _BORROWED] + list(_FOR_THE_TESTS)
    WHEELS.mkdir(exist_ok=True)
    for old in (REQUIREMENTS, *WHEELS.glob("*.whl")):
        old.unlink(missing_ok=True)
    platforms = [f"--platform={glibc}_{machine}" for glibc in _GLIBC]
    for python in pythons:
        # The tested versions need Python 3.11.
        versions = _FOR_PYTHON_3_10 if python == "3.10" else ("--constraint", ROOT / "constraints.txt")
        target = ("--only-binary=:all:", f"--python-version={python}", *platforms)
        pip(sys.executable, "download", "--dest", WHEELS, *target, *versions, *needs)
    REQUIREMENTS.write_text("\n".join(needs) + "\n")  # last, since it marks the folder as complete
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(
        f"wheels/ holds {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, for Python {', '.join(pythons)} on {machine}."
    )


def install(folder: Path) -> None:
    venv.create(folder, clear=(folder / "pyvenv.cfg").exists(), symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": folder}))
    # --system-site-packages would miss a torch that is itself in a virtual environment.
    borrowed = [entry for entry in sys.path[1:] if Path(entry).is_dir()]
    (packages / "borrowed.pth").write_text("\n".join([str(ROOT), *borrowed]) + "\n")
    pip(folder / "bin/python", "install", "--no-index", "--find-links", WHEELS, "--requirement", REQUIREMENTS)


def pip(python: str | Path, *arguments: str | Path) -> None:
    if status := subprocess.call([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    filling = commands.add_parser("fill")
    filling.add_argument("--python", nargs="+", default=list(PYTHONS), metavar="VERSION")
    filling.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    commands.add_parser("install").add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "install":
        install(arguments.folder.resolve())
    elif sys.version_info < (3, 11):
        parser.error("filling the folder takes Python 3.11 or later")
    else:
        fill(arguments.python, arguments.machine)


if __name__ == "__main__":
    main()
