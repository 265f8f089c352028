"""The IPython shell of a rank."""

from __future__ import annotations

import ast
import contextlib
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
        name, self.file = self.file, f"<nested cell {number}-{hash(transformed_code)}>"
        return name

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        """A traceback shows a magic as it was typed."""
        name = CachingCompiler.cache(self, transformed_code, number, raw_code)
        lines = linecache.getlines(name)
        for index, (line, typed) in enumerate(zip(lines, (raw_code or "").splitlines(), strict=False)):
            if "get_ipython()." in line and ("%" in typed or "!" in typed):
                lines[index] = typed + "\n"
        return name


class RankShell(ZMQInteractiveShell):
    _notebook_autoreload = ""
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
        if code.autoreload != self._notebook_autoreload:
            self._notebook_autoreload = code.autoreload
            self.extension_manager.load_extension("autoreload")
            self.run_line_magic("autoreload", code.autoreload or "0")
        self._quiet = _ends_in_semicolon(code.source)
        file, magics = cell_file(code.label, cell), match[0] if (match := _WRAPPING_MAGICS.match(code.source)) else ""
        source, transformed = self._at_line(code.source[len(magics) :], code.first_line + magics.count("\n"))
        self.compile.file = file
        if magics:
            self._body = transformed, self.compile.cache(transformed, raw_code=source)
            source = f"{magics}get_ipython().run_body(){';' * self._quiet}"
            transformed = self.transform_cell(source)
        warnings.filterwarnings("ignore", "To exit: use")
        result = None
        try:
            result = await self.run_cell_async(source, store_history=False, transformed_cell=transformed)
        finally:
            self.last_execution_result = None  # it would pin the cell's value
            body_error, self._body_error = self._body_error, None
            self.events.trigger("post_execute")
            if result is not None:
                self.events.trigger("post_run_cell", result)
        errors = (body_error, result.error_before_exec, result.error_in_exec)
        error = next((error for error in errors if error is not None), None)
        return None if _is_success(error) else error

    def _at_line(self, source: str, first_line: int) -> tuple[str, str]:
        """Return the source as typed and as Python, each padded so that it begins at `first_line`."""
        # IPython drops leading blank lines.
        blank = next((index for index, line in enumerate(source.splitlines()) if line.strip()), 0)
        above = "\n" * (first_line - 1)
        return above + source, above + "\n" * blank + self.transform_cell(source)

    def run_body(self) -> object:
        """What a wrapping magic is given to run, in place of the cell's body."""
        source, file = self._body
        try:
            tree = self.transform_ast(self.compile.ast_parse(source, file))
            last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
            exec(self.compile(tree, file, "exec"), self.user_ns)
            return eval(self.compile(ast.Expression(last), file, "eval"), self.user_ns) if last else None
        except BaseException as error:
            self._body_error = error
            raise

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

    def init_completer(self) -> None:
        ZMQInteractiveShell.init_completer(self)
        self.Completer.custom_matchers.append(self._attributes)

    def _attributes(self, token: str) -> list[str]:
        """IPython will not follow a module's children or parameters, since `__getattr__` provides them."""
        path = _PATH_AND_ATTRIBUTE.search(self.Completer.text_until_cursor)
        if not (path and token.endswith(path[2])):
            return []
        from nbdist._training.values.lookup import look_up

        try:
            names = dir(look_up(ast.parse(path[1], mode="eval").body, self.user_ns))
        except Exception:  # the path leads nowhere, or the user's `__dir__` has raised
            return []
        begun = path[2][1:]
        wanted = (name for name in names if name.startswith(begun) and (begun or not name.startswith("_")))
        return [token.removesuffix(begun) + name for name in wanted]

    def init_prompts(self) -> None:
        """Without `sys.ps1` a rank passes for a script, as under torchrun. Lightning refuses DDP otherwise."""

    def init_displayhook(self) -> None:
        ZMQInteractiveShell.init_displayhook(self)
        self._quiet = False
        self.displayhook.quiet = lambda: self._quiet  # IPython looks for the semicolon in the history, which is off

    def showtraceback(self, *arguments: Any, **named: Any) -> None:
        """A cell's error is reported once for all ranks, not here. Print any other, such as a repr's, or it is lost."""
        caller, error = sys._getframe(1).f_code.co_name, sys.exc_info()[1]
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
    """As for IPython, comments do not count."""
    if ";" not in source:
        return False
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the line of a magic need not be Python
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        return [each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT][-1:] == [";"]
    return source.rstrip().endswith(";")
