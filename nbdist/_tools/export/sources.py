"""Cells, from a saved notebook or from a kernel's history."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from nbdist._errors import OptionError

_TAGS_THAT_LEAVE_OUT = ("skip-export", "raises-exception")
_HEADING = re.compile(r"^#{1,6} +(.+)$", re.MULTILINE)
_FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Cell:
    number: int
    """What --skip takes: the position in a saved notebook, or the number in `In[7]`."""
    name: str
    code: str
    heading: str = ""
    left_out: str = ""
    """Why, if it is."""
    kept: bool = False
    """The notebook's own code is carried along even if it feeds no push."""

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

    def without(self, numbers: Collection[int]) -> Source:
        if numbers and not any(cell.number in numbers for cell in self.cells):
            raise OptionError(f"--skip names no code cell of {self.name}. Cells count from 1, text cells included")
        cells = [dataclasses.replace(c, left_out="by --skip") if c.number in numbers else c for c in self.cells]
        return dataclasses.replace(self, cells=cells)


def read_history(inputs: Sequence[str], failed: Collection[int], auto: bool) -> Source:
    cells = [
        Cell(number, f"In[{number}]", _tidy(code), left_out="after failing" if number in failed else "")
        for number, code in enumerate(inputs)
    ]
    return Source("this session", [cell for cell in cells if cell.code.strip()], auto)


def read_notebook(path: Path) -> Source:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about cell ids and the like, which do not matter here
            notebook = nbformat.convert(nbformat.reader.reads(data.decode(json.detect_encoding(data))), 4)
        return Source(path.name, _code_cells(notebook.cells))
    except Exception as error:  # nbformat raises whatever a damaged file leads it into
        reason = textwrap.shorten(str(error.__cause__ or error), 100)
        raise OptionError(
            f"{path} is not a notebook that can be read ({reason}). Give an .ipynb file as Jupyter saves it"
        ) from None


def _code_cells(saved: Sequence[Any]) -> list[Cell]:
    cells, heading = [], ""
    for number, cell in enumerate(saved, 1):
        text = _tidy(cell.source)
        if cell.cell_type == "markdown":
            heading = [heading, *_HEADING.findall(_FENCED_CODE.sub("", text))][-1].strip()
        elif cell.cell_type == "code" and text.strip():
            tags = cell.metadata.get("tags", ())
            left_out = next((f"by the tag {tag}" for tag in _TAGS_THAT_LEAVE_OUT if tag in tags), "")
            cells.append(Cell(number, f"cell {number}", text, heading, left_out, "keep-in-export" in tags))
            heading = ""
    return cells


def _tidy(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
