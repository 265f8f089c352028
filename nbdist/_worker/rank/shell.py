"""The IPython shell of a rank."""

from __future__ import annotations

import runpy
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler

from nbdist._protocol.facts import cell_file
from nbdist._protocol.requests import Code


class CellCompiler(CachingCompiler):
    def __init__(self) -> None:
        CachingCompiler.__init__(self)
        self.file = "<nbdist>"

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, self.file = self.file, f"<nested cell {number}-{hash(transformed_code)}>"
        return name


class RankShell(ZMQInteractiveShell):
    _notebook_autoreload = ""
    compile: CellCompiler
    displayhook: Any
    extension_manager: Any
    transform_cell: Callable[[str], str]

    async def run_notebook_cell(self, cell: int, code: Code) -> BaseException | None:
        """Run it under the notebook's own name and line numbers, and return what it raised."""
        if code.autoreload != self._notebook_autoreload:
            self._notebook_autoreload = code.autoreload
            self.extension_manager.load_extension("autoreload")
            self.run_line_magic("autoreload", code.autoreload or "0")
        lines = code.source.splitlines()
        blank = next((index for index, line in enumerate(lines) if line.strip()), 0)  # IPython drops these
        transformed = "\n" * (code.first_line - 1 + blank) + self.transform_cell(code.source)
        self.compile.file = cell_file(code.label, cell)
        self._quiet = code.source.rstrip().endswith(";")
        warnings.filterwarnings("ignore", "To exit: use")
        result = None
        try:
            result = await self.run_cell_async(code.source, store_history=False, transformed_cell=transformed)
        finally:
            self.last_execution_result = None  # it would pin the cell's value
            self.events.trigger("post_execute")
            if result is not None:
                self.events.trigger("post_run_cell", result)
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return None if _is_success(error) else error

    def safe_execfile(self, fname: Any, *where: Any, exit_ignore: bool = False, **named: Any) -> None:
        """For `%run`, which would only print the script's exception, and go on."""
        try:
            ZMQInteractiveShell.safe_execfile(self, fname, *where, **{**named, "raise_exceptions": True})
        except SystemExit:
            if not exit_ignore:
                raise

    def safe_run_module(self, mod_name: str, where: dict[str, Any]) -> None:
        """As `safe_execfile`, for `%run -m`."""
        try:
            where.update(runpy.run_module(mod_name, run_name="__main__", alter_sys=True))
        except SystemExit as error:
            if not _is_success(error):
                raise

    def init_instance_attrs(self) -> None:
        ZMQInteractiveShell.init_instance_attrs(self)
        self.compile = CellCompiler()  # ipykernel 6 has no setting for it

    def init_prompts(self) -> None:
        """Without `sys.ps1` a rank passes for a script, as under torchrun. Lightning refuses DDP otherwise."""

    def init_displayhook(self) -> None:
        ZMQInteractiveShell.init_displayhook(self)
        self._quiet = False
        self.displayhook.quiet = lambda: self._quiet  # IPython looks for the semicolon in the history, which is off

    def showtraceback(self, *arguments: Any, **named: Any) -> None:
        """The kernel reports errors, once for all ranks."""

    def showsyntaxerror(self, *arguments: Any, **named: Any) -> None:
        """As `showtraceback`."""

    def showindentationerror(self) -> None:
        """As `showtraceback`."""

    def enable_gui(self, gui: str | None = None) -> None:
        """A rank has no windows, and ipykernel's would fail even for `%matplotlib inline`."""

    def ask_exit(self) -> NoReturn:
        raise SystemExit("a cell cannot end its rank: use %dist_shutdown, or sys.exit() to end only the cell")


def _is_success(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)
