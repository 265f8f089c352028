"""The IPython shell of a rank."""

from __future__ import annotations

import ast
import io
import linecache
import re
import runpy
import sys
import tokenize
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler

from nbdist._protocol.environment import EnvironmentChanges
from nbdist._protocol.facts import cell_file
from nbdist._protocol.requests import Code
from nbdist._rank.environment_sync import EnvironmentSync
from nbdist._rank.evidence.statements import pop_last_expression

# These compile their body under a name and line numbers of their own, and some swallow its exception.
_WRAPPING_MAGICS = re.compile(r"(\s*%%(time|capture|prun)\b(?!.*--no-raise-error).*\n(?=\s*\S))*")
_PATH_AND_ATTRIBUTE = re.compile(r"(?<![\w.\])])(\w+(?:\.\w+|\[[^\[\]]+\])+)(\.\w*)$")
_RUNNERS_OF_A_CELL = ("run_code", "run_ast_nodes", "run_cell_async", "_run_cell")


class CellCompiler(CachingCompiler):
    __call__: Callable[..., Any]

    def __init__(self) -> None:
        CachingCompiler.__init__(self)
        self.file = "<nbdist>"

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """Return the name that was set for this cell. One that it runs in turn, as through a magic, gets another."""
        name = self.file
        self.file = f"<nested cell {number}-{hash(transformed_code)}>"
        return name

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        """Keep the cell's lines for tracebacks, with each magic as it was typed."""
        name = CachingCompiler.cache(self, transformed_code, number, raw_code)
        lines = linecache.getlines(name)
        for index, (line, typed) in enumerate(zip(lines, (raw_code or "").splitlines(), strict=False)):
            if "get_ipython()." in line and ("%" in typed or "!" in typed):
                lines[index] = typed + "\n"
        return name


class RankShell(ZMQInteractiveShell):
    notebook_autoreload = ""
    """The notebook's mode of `%autoreload`, as of the last cell."""
    _body_error: BaseException | None = None
    follower: EnvironmentSync
    compile: CellCompiler
    displayhook: Any
    extension_manager: Any
    transform_cell: Callable[[str], str]
    transform_ast: Callable[[Any], Any]

    async def run_notebook_cell(self, cell: int, code: Code) -> BaseException | None:
        """Run the cell under the notebook's own name and line numbers, and return what it raised."""
        if isinstance(code.surroundings, EnvironmentChanges):
            self.follower.follow(code.surroundings)
        if code.autoreload != self.notebook_autoreload:
            self.notebook_autoreload = code.autoreload
            self.extension_manager.load_extension("autoreload")
            self.run_line_magic("autoreload", code.autoreload or "0")
        self._quiet = _ends_in_semicolon(code.source)
        source, transformed = self._prepare(cell, code)
        warnings.filterwarnings("ignore", "To exit: use")
        result = None
        try:
            result = await self.run_cell_async(source, store_history=False, transformed_cell=transformed)
        finally:
            self.last_execution_result = None  # it would pin the cell's value
            body_error = self._body_error
            self._body_error = None
            self.events.trigger("post_execute")
            if result is not None:
                self.events.trigger("post_run_cell", result)
        errors = (body_error, result.error_before_exec, result.error_in_exec)
        error = next((error for error in errors if error is not None), None)
        return None if _is_success(error) else error

    def _prepare(self, cell: int, code: Code) -> tuple[str, str]:
        """Return what IPython is to run, as typed and as Python. A wrapping magic gets a call of `run_body`."""
        match = _WRAPPING_MAGICS.match(code.source)
        magics = match[0] if match else ""
        source, transformed = self._at_line(code.source[len(magics) :], code.first_line + magics.count("\n"))
        self.compile.file = cell_file(code.label, cell)
        if not magics:
            return source, transformed
        self._body = transformed, self.compile.cache(transformed, raw_code=source)
        source = f"{magics}get_ipython().run_body()"
        if self._quiet:
            source += ";"
        return source, self.transform_cell(source)

    def _at_line(self, source: str, first_line: int) -> tuple[str, str]:
        """Return the source as typed and as Python, each padded so that it begins at `first_line`."""
        # IPython drops leading blank lines.
        blank = next((index for index, line in enumerate(source.splitlines()) if line.strip()), 0)
        above = "\n" * (first_line - 1)
        return above + source, above + "\n" * blank + self.transform_cell(source)

    def run_body(self) -> object:
        """Run the body of a cell under a wrapping magic, with its own name and line numbers."""
        source, file = self._body
        try:
            tree = self.transform_ast(self.compile.ast_parse(source, file))
            last = pop_last_expression(tree)
            exec(self.compile(tree, file, "exec"), self.user_ns)
            return eval(self.compile(last, file, "eval"), self.user_ns) if last else None
        except BaseException as error:
            self._body_error = error
            raise

    def safe_execfile(self, fname: Any, *where: Any, exit_ignore: bool = False, **named: Any) -> None:
        """Run a file for `%run`, and raise what it raises. IPython would only print that, and go on."""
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

    def init_completer(self) -> None:
        ZMQInteractiveShell.init_completer(self)
        self.Completer.custom_matchers.append(self._attributes)

    def _attributes(self, token: str) -> list[str]:
        """Complete a path through a model's children or parameters. IPython will not, as `__getattr__` gives them."""
        path = _PATH_AND_ATTRIBUTE.search(self.Completer.text_until_cursor)
        if not (path and token.endswith(path[2])):
            return []
        from nbdist._training.values.lookup import look_up

        try:
            names = dir(look_up(ast.parse(path[1], mode="eval").body, self.user_ns))
        except Exception:  # the path leads nowhere, or the user's `__dir__` has raised
            return []
        begun = path[2][1:]
        if not begun:
            names = [name for name in names if not name.startswith("_")]
        return [token.removesuffix(begun) + name for name in names if name.startswith(begun)]

    def init_prompts(self) -> None:
        """Without `sys.ps1` a rank passes for a script, as under torchrun. Lightning refuses DDP otherwise."""

    def init_displayhook(self) -> None:
        ZMQInteractiveShell.init_displayhook(self)
        self._quiet = False
        self.displayhook.quiet = lambda: self._quiet  # IPython looks for the semicolon in the history, which is off

    def showtraceback(self, *arguments: Any, **named: Any) -> None:
        """A cell's error is reported once for all ranks, not here. Print any other, such as a repr's, or it is lost."""
        caller = sys._getframe(1).f_code.co_name
        error = sys.exc_info()[1]
        if caller == "time" and error is not None:  # older versions of `%time` would go on
            raise error
        if caller not in _RUNNERS_OF_A_CELL and error is not None:
            traceback.print_exc()

    def showsyntaxerror(self, *arguments: Any, **named: Any) -> None:
        """A syntax error is reported once for all ranks, like a cell's other errors."""

    def showindentationerror(self) -> None:
        """As `showsyntaxerror`."""

    def enable_gui(self, gui: str | None = None) -> None:
        """A rank has no windows, and ipykernel's `enable_gui` would fail even for `%matplotlib inline`."""

    def ask_exit(self) -> NoReturn:
        raise SystemExit("a cell cannot end its rank: use %dist_shutdown, or sys.exit() to end only the cell")


def _is_success(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _ends_in_semicolon(source: str) -> bool:
    """Whether the cell's value is to be hidden. As for IPython, comments do not count."""
    if ";" not in source:
        return False
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (tokenize.TokenError, SyntaxError):  # the line of a magic need not be Python
        return source.rstrip().endswith(";")
    words = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return words[-1:] == [";"]
