"""The variables that an expression sees on a rank: those of the running functions, over the notebook's."""

from __future__ import annotations

import ast
import builtins
import dis
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from nbdist._errors import OptionError
from nbdist._process.frames import is_user_file
from nbdist._process.local_variables import drop_copy, locals_of, own_names

_MAX_MESSAGE_LENGTH = 500


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text.strip(), "<expression>", "eval")
        self.code = compile(self.tree, "<expression>", "eval")
        self.names = frozenset(_names_read(self.code))
        """The global names that it reads."""
        self.own_names = frozenset(_names_bound(self.tree))
        """The names that it binds itself, as a comprehension or a lambda does."""
        self.is_name = isinstance(self.tree.body, ast.Name)
        self.assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(self.tree))

    def is_defined_in(self, variables: Mapping[str, Any]) -> bool:
        return not self.undefined_in(variables)

    def undefined_in(self, variables: Mapping[str, Any]) -> list[str]:
        return sorted(name for name in self.names if name not in variables and not hasattr(builtins, name))


def describe_error(error: BaseException) -> str:
    """Say why an expression has failed, in words that can end a sentence."""
    if isinstance(error, NameError) and error.name:
        return f"`{error.name}` is not defined"
    text = str(error) if isinstance(error, OptionError) else traceback.format_exception_only(error)[-1].strip()
    return text[:_MAX_MESSAGE_LENGTH].rstrip(".")


def scope_of(
    frame: FrameType | None, namespace: dict[str, Any], names: Collection[str] | None = None
) -> dict[str, Any]:
    """Copy the variables that this frame and its callers see, or only `names`. An inner one hides an outer one."""
    return scope_and_function(frame, namespace, names)[0]


def visible_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return what an expression on the main thread sees. In a pause, the paused functions' variables come first."""
    frame = sys._getframe()
    return scope_of(frame, namespace) if _users_frames(frame) else namespace


def scope_and_function(
    frame: FrameType | None, namespace: dict[str, Any], names: Collection[str] | None
) -> tuple[dict[str, Any], str]:
    """As `scope_of`, with the name of the innermost function that has supplied a variable."""
    outermost_first = _users_frames(frame)[::-1]
    scope: dict[str, Any] = {}
    for each in outermost_first:
        scope.update(_only(names, each.f_globals))
    scope.update(_only(names, namespace))
    function = ""
    for each in outermost_first:
        if own := locals_of(each, names):
            scope.update(own)
            function = each.f_code.co_name
    return scope, function


def names_in_functions(frame: FrameType | None) -> set[str]:
    """Name the variables of the user's running functions, without reading any."""
    return {name for each in _users_frames(frame) for name in own_names(each.f_code) if name.isidentifier()}


def drop_copies(frame: FrameType) -> None:
    """Let go of what reading these frames' variables has pinned. Only the main thread can do that."""
    for each in _users_frames(frame):
        drop_copy(each)


def _only(names: Collection[str] | None, variables: dict[str, Any]) -> dict[str, Any]:
    if names is None:
        return variables
    return {name: variables[name] for name in names if name in variables}


def _users_frames(frame: FrameType | None) -> list[FrameType]:
    """List this frame and its callers, if their code is the user's. The innermost comes first."""
    frames = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _names_bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _names_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_read(constant)
