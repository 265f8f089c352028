"""Copies the course out of the installed package."""

from __future__ import annotations

import importlib.util
import shlex
import sys
from pathlib import Path

from nbdist._errors import OptionError

_PACKAGE = Path(__file__).parents[1]
_PLACES = (_PACKAGE / "_course", _PACKAGE.parent / "notebooks")  # in a wheel, and in an editable install


def lessons() -> list[Path]:
    for folder in _PLACES:
        if found := sorted(folder.glob("[0-9][0-9]_*.ipynb")):
            return found
    raise OptionError(f"the course is missing from {_PACKAGE}: install nbdist again")


def copy_course(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in lessons():
            print(f"{_copy(lesson, folder / lesson.name):6} {folder / lesson.name}")
    except OSError as error:
        reason = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise OptionError(f"cannot write to {folder}: {reason}. Name another folder") from None
    needed = [name for name in ("jupyterlab", "matplotlib") if importlib.util.find_spec(name) is None]
    python = shlex.quote(sys.executable)
    print("\nOpen the course in your notebook program, or with:\n")
    if needed:
        print(f"    {python} -m pip install {' '.join(needed)}")
    print(f"    {python} -m jupyterlab {shlex.quote(str(folder / lessons()[0].name))}")


def _copy(lesson: Path, target: Path) -> str:
    data = lesson.read_bytes()
    try:
        file = target.open("xb")
    except FileExistsError:
        return "kept"
    try:
        with file:
            file.write(data)
    except OSError:
        target.unlink()  # or the next run would keep half a notebook
        raise
    return "copied"
