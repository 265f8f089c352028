"""What a notebook does, in order: code on the ranks, code in the notebook, and copies between the two."""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

from nbdist._magics import parsing
from nbdist._magics.cells import CellMagics
from nbdist._magics.expressions import has_assignment
from nbdist._magics.pool import PoolMagics
from nbdist._magics.routing import Router
from nbdist._magics.variables import VariableMagics, names_and_ranks, read_pull
from nbdist._protocol.ranks import parse_numbers
from nbdist._tools.export.code import Statement, split_statements
from nbdist._tools.export.escapes import (
    TRANSPARENT_CELL_MAGICS,
    Escape,
    escape_of,
    escapes_in,
    has_expansion,
    plain_python,
)
from nbdist._tools.export.sources import Cell, Source

_CHANGE_THE_POOL = re.compile(r"dist_(init|mode|push|pull|reset|restart|restore|run|shutdown)")
_WITHOUT_EFFECT = re.compile(r"""--(save-every|watch)[ =]+("[^"]*"|'[^']*'|\S+)""")
_ONLY_FOR_A_NOTEBOOK = re.compile(r"dist_\w+|sync|timeline_\w+|config|\w*load_ext")
_SETTING = re.compile(r"NBDist\.(auto|num_processes|backend|env|gpu_ids|hosts|hostfile)\s*=\s*(.+)")
_EXPANSION = re.compile(r"\{[^{}]*\}|\$[\w.]+")
_UNKNOWN_VALUE = 987654
"""This number stands in for an expansion, so that the other options of its line can still be parsed."""


@dataclass(frozen=True, eq=False)
class NotebookStep:
    cell: Cell


@dataclass(frozen=True, eq=False)
class OnRanks(NotebookStep):
    statements: list[Statement]
    ranks: list[int] | None


@dataclass(frozen=True, eq=False)
class Local(NotebookStep):
    statements: list[Statement]


@dataclass(frozen=True, eq=False)
class PushStep(NotebookStep):
    names: list[str]
    ranks: list[int] | None
    scatter: bool


@dataclass(frozen=True, eq=False)
class PullStep(NotebookStep):
    names: list[str]


@dataclass(frozen=True, eq=False)
class RestartStep(NotebookStep):
    """The ranks lose their variables."""


@dataclass(frozen=True)
class PoolShape:
    """The options of %dist_init that a script must follow."""

    size: int | None = None
    several_hosts: bool = False
    gpu_ids: list[int] | None = None
    backend: str | None = None
    env: dict[str, str] = field(default_factory=dict)


def read_steps(source: Source) -> tuple[list[NotebookStep], PoolShape]:
    reader = _Reader(source.auto, source.has_run)
    for cell in source.cells:
        try:
            if cell.problem and not cell.left_out:
                raise ValueError(cell.problem)
            if not cell.left_out:
                reader.read(cell, cell.code, typed=True, failed_at=cell.failed_at)
        except SyntaxError as error:
            raise cell.error(f"it is not valid Python ({error.msg}: `{(error.text or '').strip()}`)") from None
        except (UsageError, ValueError) as error:
            raise cell.error(str(error)) from None
    return reader.steps, reader.used_shape or PoolShape()


class _Router(Router):
    """Routes cells by the same rules as in a notebook, but with no kernel behind them."""

    def __init__(self, notebook: Any, typed: bool) -> None:
        super().__init__(notebook)
        self._typed = typed

    def _typed_by_the_user(self) -> bool:
        return self._typed


class _Reader:
    """Follows the magics as a kernel would. Its `auto` and `session` are what the router looks at."""

    def __init__(self, auto: bool, has_run: bool) -> None:
        self.auto = auto
        self.session: PoolShape | None = None
        self.used_shape: PoolShape | None = None
        self.steps: list[NotebookStep] = []
        self._defaults: dict[str, Any] = {}
        self._has_run = has_run
        self._in_background: Cell | None = None

    def read(self, cell: Cell, code: str, typed: bool, failed_at: Sequence[int] = ()) -> None:
        """Add the steps of a cell.

        If it failed, the statements before the failure count, since they had their effect.
        """
        transformer = TransformerManager()
        transformer.cleanup_transforms.append(_Router(self, typed))
        last_line = 0
        for statement in split_statements(plain_python(transformer.transform_cell(code))):
            escape = escape_of(statement.tree.body[0])
            last_line += statement.text.count("\n") + 1
            if failed_at and last_line >= failed_at[0]:
                if escape and escape.prefix == "%%" and escape.name in TRANSPARENT_CELL_MAGICS and failed_at[1:]:
                    self.read(cell, escape.body, typed=False, failed_at=failed_at[1:])
                elif not escape:
                    _refuse_nested_magics(statement)
                return
            if escape and escape.prefix == "%%":
                self._cell_magic(cell, escape, statement)
            elif escape and escape.prefix == "%" and _ONLY_FOR_A_NOTEBOOK.fullmatch(escape.name):
                self._line_magic(cell, escape)
            else:
                self._local(cell, statement)

    def _local(self, cell: Cell, statement: Statement) -> None:
        _refuse_nested_magics(statement)
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Local) and last.cell is cell:
            last.statements.append(statement)
        else:
            self.steps.append(Local(cell, [statement]))

    def _cell_magic(self, cell: Cell, escape: Escape, statement: Statement) -> None:
        if escape.name in TRANSPARENT_CELL_MAGICS:
            self.read(cell, escape.body, typed=False)
        elif escape.name in ("distributed", "rank"):
            given = _parse(getattr(CellMagics, escape.name), replace(escape, line=_WITHOUT_EFFECT.sub("", escape.line)))
            ranks = given.ranks
            self._in_background = cell if given.background else None
            self.steps.append(OnRanks(cell, _rank_statements(escape.body), self._select(" ".join(ranks or ()))))
        elif re.search(r"^\s*%+(distributed|rank|dist_push)\b", escape.body, re.MULTILINE) and escape.name == "timeit":
            raise ValueError("%%timeit runs it an unknown number of times. Take that line out")
        else:
            self._local(cell, statement)

    def _line_magic(self, cell: Cell, escape: Escape) -> None:
        match escape.name:
            case "dist_init":
                self._init(escape)
            case "dist_mode":
                given = _parse(CellMagics.dist_mode, escape)
                self.auto = given.enable or (self.auto and not given.disable)
                self.session = self.session or (self._shape({}) if given.enable else None)
            case "dist_attach":
                raise ValueError("the pool that it joins holds what other cells have made, and a script starts empty")
            case "dist_shutdown" | "dist_detach":
                self.session = None
                self.steps.append(RestartStep(cell))
            case "dist_restart" if _parse(PoolMagics.dist_restart, escape).ranks:
                raise ValueError("a script cannot replace some of its ranks")
            case "dist_restart" | "dist_reset":
                self.steps.append(RestartStep(cell))
            case "dist_restore":
                raise ValueError("%dist_restore has no translation. Load a checkpoint in a distributed cell")
            case "dist_run":
                raise ValueError(
                    "%dist_run has no translation, since its script runs as it is under `nbdist run` or torchrun. "
                    "To build on it, import it in a distributed cell"
                )
            case "dist_wait":
                self._in_background = None
            case "dist_interrupt" if self._in_background and not self._has_run:
                raise ValueError(f"it stops {self._in_background.name}, which a script would run to its end")
            case "dist_push":
                given = _parse(VariableMagics.dist_push, escape)
                if given.from_rank is not None:
                    raise ValueError("--from-rank has no translation. Use dist.broadcast in a distributed cell")
                names, ranks = names_and_ranks(given)
                self.steps.append(PushStep(cell, names, self._select(ranks), given.scatter))
            case "dist_pull":
                line = escape.line if has_assignment(escape.line) else _with_unknowns(escape, "unknown").line
                self.steps.append(PullStep(cell, list(read_pull(line)[0])))
            case "dist_pause":
                raise ValueError("a script cannot run cells inside a paused one")
            case "config" if setting := _SETTING.fullmatch(escape.line.strip()):
                self._configure(*setting.groups())
            case "load_ext" if escape.line.strip() == "nbdistributed":
                raise ValueError("it loads nbdistributed. Load nbdist instead, and add --auto to %dist_init")

    def _configure(self, name: str, value: str) -> None:
        try:
            self._defaults[name] = ast.literal_eval(value)
        except ValueError:
            raise ValueError(f"the value of NBDist.{name} is known only to a kernel. Write it out") from None
        self.auto = self._defaults.pop("auto", self.auto)

    def _init(self, escape: Escape) -> None:
        given = vars(_parse(PoolMagics.dist_init, _with_unknowns(escape)))
        if str(_UNKNOWN_VALUE) in f"{given['env']}{given['backend']}":
            raise ValueError(f"the values in `{escape}` are known only to a kernel. Write them out")
        self.auto |= given["auto"]
        self.session = self._shape({name: value for name, value in given.items() if value is not None})

    def _shape(self, given: dict[str, Any]) -> PoolShape:
        chosen = {**self._defaults, **given}
        gpus = parse_numbers(given["gpu_ids"]) if "gpu_ids" in given else chosen.get("gpu_ids")
        gpus = None if gpus and _UNKNOWN_VALUE in gpus else gpus
        size = chosen.get("num_processes") or (len(gpus) if gpus else None)
        env = {**self._defaults.get("env", {}), **dict(item.partition("=")[::2] for item in given.get("env", ()))}
        several_hosts = any(name in chosen for name in ("hosts", "hostfile", "slurm"))
        return PoolShape(None if size == _UNKNOWN_VALUE else size, several_hosts, gpus, chosen.get("backend"), env)

    def _select(self, text: str | None) -> list[int] | None:
        """Note that a step uses the pool, and return the ranks that it selects, or None for all."""
        self.session = self.session or self._shape({})
        if self.used_shape not in (None, self.session):
            raise ValueError(
                "it runs on another pool than the distributed cells before it, and a script has only one. "
                "Skip the cells of all pools but one"
            )
        self.used_shape = self.session
        ranks = sorted(set(parse_numbers(text))) if text else None
        if ranks and self.session.size and ranks[-1] >= self.session.size:
            raise ValueError(f"there is no rank {ranks[-1]} in a pool of {self.session.size}")
        return ranks


def _refuse_nested_magics(statement: Statement) -> None:
    if nested := next((e for e in escapes_in(statement.tree) if _CHANGE_THE_POOL.fullmatch(e.name)), None):
        raise ValueError(f"`{nested}` is inside another statement. Give it an unindented line of its own")


def _rank_statements(body: str) -> list[Statement]:
    code = TransformerManager().transform_cell(body)
    first = next(iter(ast.parse(code).body), None)
    escape = escape_of(first) if first else None
    if escape and escape.prefix == "%%" and escape.name in TRANSPARENT_CELL_MAGICS:
        return _rank_statements(escape.body)
    return split_statements(plain_python(code))


def _with_unknowns(escape: Escape, word: str = str(_UNKNOWN_VALUE)) -> Escape:
    return Escape(escape.node, escape.prefix, escape.name, _EXPANSION.sub(word, escape.line))


def _parse(magic: Any, escape: Escape) -> argparse.Namespace:
    words = parsing.split_options(escape.line, magic.parser)
    if any(map(has_expansion, words)):
        raise ValueError(f"the values in `{escape}` are known only to a kernel. Write them out")
    arguments: argparse.Namespace = magic.parser.parse_args(words)
    return arguments
