"""Cells, from a saved notebook or from a kernel's history."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from nbdist._errors import OptionError

_TAGS_THAT_LEAVE_OUT = ("skip-export", "raises-exception")
_PUSH_AND_MORE = re.compile(r"^\s*%dist_push\b.*\n(\s*#.*\n)*\s*[^\s#]", re.MULTILINE)
_HEADING = re.compile(r"^#{1,6} +(.+)$", re.MULTILINE)
_FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Cell:
    number: int
    """The number that --skip takes: the position in a saved notebook, or the number in `In[7]`."""
    name: str
    code: str
    heading: str = ""
    left_out: str = ""
    """Why the cell is left out, or empty if it is not."""
    kept: bool = False
    """The cell's local code is exported even if no push depends on it."""
    failed_at: tuple[int, ...] = ()
    """The line at which its local code failed, and then the line in the body of a magic such as %%time."""
    problem: str = ""
    """Why the cell's effect is unknown, or empty if it is known."""

    def error(self, problem: str) -> OptionError:
        lines = [line for line in map(str.strip, self.code.splitlines()) if line and not line.startswith("#")]
        telling = next((line for line in lines if not line.startswith("%%")), lines[0] if lines else "")
        return OptionError(
            f"cannot export {self.name} (`{textwrap.shorten(telling, 50, placeholder='…')}`): {problem}. "
            f"To leave the cell out, add --skip {self.number}"
        )


@dataclass(frozen=True)
class Source:
    name: str
    cells: list[Cell]
    auto: bool = False
    """`NBDist.auto` before the first cell."""
    has_run: bool = False
    """The source is a kernel's history, so it is known how each cell ended."""

    def without(self, numbers: Collection[int]) -> Source:
        if numbers and not any(cell.number in numbers for cell in self.cells):
            raise OptionError(f"--skip names no code cell of {self.name}. Cells count from 1, text cells included")
        cells = [dataclasses.replace(c, left_out="by --skip") if c.number in numbers else c for c in self.cells]
        return dataclasses.replace(self, cells=cells)


def read_history(
    inputs: Sequence[str], failed: Mapping[int, tuple[int, ...]], running: Collection[int], auto: bool
) -> Source:
    """`failed` has each failed cell's `failed_at`, which is empty if none of its local code ran."""
    cells = [
        Cell(
            number,
            f"In[{number}]",
            _tidy(code),
            left_out="after failing" if number in failed and set(failed[number]) <= {1} else "",
            failed_at=failed.get(number, ()),
            problem="it is still running. Use %dist_wait first" if number in running else "",
        )
        for number, code in enumerate(inputs)
    ]
    return Source("this session", [cell for cell in cells if cell.code.strip()], auto, has_run=True)


def read_notebook(path: Path) -> Source:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}. Check its path and permissions") from None
    except UnicodeDecodeError:
        raise OptionError(
            f"{path} is not a notebook that can be read (it is neither UTF-8 nor UTF-16 text). "
            "Give an .ipynb file as Jupyter saves it, in UTF-8"
        ) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about cell ids and the like, which do not matter here
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        return Source(path.name, _code_cells(notebook.cells))
    except Exception as error:  # nbformat raises whatever a damaged file leads it into
        reason = textwrap.shorten(str(error.__cause__ or error), 100)
        raise OptionError(
            f"{path} is not a notebook that can be read ({reason}). Give an .ipynb file as Jupyter saves it"
        ) from None


def _code_cells(saved: Sequence[Any]) -> list[Cell]:
    cells = []
    heading = ""
    for number, cell in enumerate(saved, 1):
        text = _tidy(cell.source)
        if cell.cell_type == "markdown":
            heading = [heading, *_HEADING.findall(_FENCED_CODE.sub("", text))][-1].strip()
        elif cell.cell_type == "code" and text.strip():
            tags = cell.metadata.get("tags", ())
            left_out = next((f"by the tag {tag}" for tag in _TAGS_THAT_LEAVE_OUT if tag in tags), "")
            cell = Cell(number, f"cell {number}", text, heading, left_out, "keep-in-export" in tags)
            if "skip-export" not in tags and left_out and _PUSH_AND_MORE.search(text):
                problem = "it may fail before its push or after it. Give the push a cell of its own"
                cell = dataclasses.replace(cell, left_out="", problem=problem)
            cells.append(cell)
            heading = ""
    return cells


def _tidy(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
