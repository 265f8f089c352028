"""Lists and evaluates the variables of a rank's frames."""

from __future__ import annotations

import ast
import itertools
import linecache
import reprlib
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from nbdist._process.local_variables import write_back
from nbdist._protocol import debugging as dbg
from nbdist._rank.evidence.statements import pop_last_expression
from nbdist._torch import modules
from nbdist._torch.debugging import DTENSOR_ATTRIBUTES

_MAX_CHILDREN = 300
_MAX_CHARACTERS = 400
_MAX_CHARACTERS_OF_A_RESULT = 20_000
_SHELL_NAMES = ("In", "Out", "exit", "quit", "get_ipython", "open")
_NOT_EXPANDED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_COLLECTIONS = (list, tuple, set, frozenset, deque)


class Inspector:
    """Answers the questions of one stop. It keeps what it has shown alive, so that the front end can expand it."""

    def __init__(self, frames: Sequence[types.FrameType]) -> None:
        self._frames = frames
        self._summary = _Summary()
        self._values: list[object] = []

    def answer(self, question: dbg.Question, gpu_is_busy: bool) -> object:
        self._summary.gpu_is_busy = gpu_is_busy
        match question:
            case dbg.ListScope(depth, is_global):
                return self._list(_scope(self._frames[depth], is_global))
            case dbg.ListChildren(handle):
                return self._children(self._values[handle - 1])
            case dbg.Evaluate(depth, code):
                value = _evaluate(code, self._frames[depth])
                text = self._summary.repr(value) if gpu_is_busy else repr(value)
                return self._variable("", value, text[:_MAX_CHARACTERS_OF_A_RESULT])
            case dbg.Render(depth, name):
                return self._render(_evaluate(name, self._frames[depth]))
            case dbg.CopyToGlobals(depth, name, new_name):
                self._frames[depth].f_globals[new_name] = self._frames[depth].f_locals[name]
                return True
            case dbg.ReadFile(path):
                return "".join(linecache.getlines(path))

    def _render(self, value: object) -> object:
        if self._summary.gpu_is_busy:
            return {"text/plain": self._summary.repr(value)}, {}
        return sys.modules["IPython"].get_ipython().display_formatter.format(value)

    def _list(self, items: Iterable[tuple[str, object]]) -> list[dbg.DebugVariable]:
        return [self._variable(name, value, self._summary.repr(value)[:_MAX_CHARACTERS]) for name, value in items]

    def _variable(self, name: str, value: object, text: str) -> dbg.DebugVariable:
        is_container = isinstance(value, (torch.Tensor, dict, *_COLLECTIONS))
        handle = 0
        if is_container or _attributes(value):
            self._values.append(value)
            handle = len(self._values)
        return dbg.DebugVariable(name, text.encode(errors="replace").decode(), type(value).__name__, handle)

    def _children(self, value: object) -> list[dbg.DebugVariable]:
        items = list(itertools.islice(_parts(value), _MAX_CHILDREN + 1))
        children = self._list(items[:_MAX_CHILDREN])
        if len(items) > _MAX_CHILDREN:
            children.append(dbg.DebugVariable("…", f"only the first {_MAX_CHILDREN} are listed"))
        return children


class _Summary(reprlib.Repr):
    """Gives a short repr on one line, and reads no GPU that is busy."""

    def __init__(self) -> None:
        super().__init__()
        self.gpu_is_busy = False
        self.maxstring = self.maxother = self.maxlong = _MAX_CHARACTERS
        self.maxlevel = 3

    def repr1(self, x: Any, level: int) -> str:
        try:
            if self.gpu_is_busy and (text := _without_reading_the_gpu(x)):
                return text
            text = super().repr1(x, level)
            if not isinstance(x, str):
                text = " ".join(text.split())
            if isinstance(x, torch.Tensor) and x.numel() > 8:
                text = f"{list(x.shape)} {text}"
            return text
        except Exception as error:
            return f"<{type(x).__name__} that cannot be shown: {type(error).__name__}>"


def _without_reading_the_gpu(value: object) -> str:
    """Describe a value whose repr might read a GPU, or return "". One that waits for a stopped peer would block."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return ""
        return f"{value.dtype} {list(value.shape)} on {value.device}, which has not finished a collective"
    if _attributes(value) or type(value).__module__ == "collections":  # any such object may hold a tensor
        return f"<{type(value).__name__}>"
    return ""


def _scope(frame: types.FrameType, is_global: bool) -> list[tuple[str, object]]:
    names = dict(frame.f_globals if is_global else frame.f_locals)
    if is_global or frame.f_locals is frame.f_globals:
        names = {name: value for name, value in names.items() if name[:1] != "_" and name not in _SHELL_NAMES}
    # Modules, classes and functions come last, since they are seldom what is looked for.
    return sorted(names.items(), key=lambda item: (isinstance(item[1], _NOT_EXPANDED), item[0]))


def _parts(value: object) -> Iterable[tuple[str, object]]:
    """Return what the front end lists under a value, each with its name."""
    if isinstance(value, torch.Tensor):
        names = ("shape", "dtype", "device", "requires_grad", "grad" if value.is_leaf else "grad_fn")
        return [(name, getattr(value, name)) for name in (*names, *DTENSOR_ATTRIBUTES) if hasattr(value, name)]
    if isinstance(value, dict):
        return ((reprlib.repr(key), item) for key, item in value.items())
    if isinstance(value, _COLLECTIONS):
        return ((str(index), item) for index, item in enumerate(value))
    attributes = _attributes(value)
    if isinstance(value, torch.nn.Module):
        public = {name: item for name, item in attributes.items() if not name.startswith("_")}
        members = modules.children_of(value) | modules.own_parameters(value) | modules.own_buffers(value)
        return (members | public).items()
    return attributes.items()


def _attributes(value: object) -> Mapping[str, object]:
    """Return an object's stored attributes. Properties are left out, since one may compute or communicate."""
    try:
        return {} if isinstance(value, _NOT_EXPANDED) else dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _evaluate(code: str, frame: types.FrameType) -> object:
    """Run statements, and return the value of the last if it is an expression."""
    tree = ast.parse(code.strip(), "<debugger>")
    last = pop_last_expression(tree)
    names = frame.f_locals

    def visible() -> dict[str, Any]:
        """A comprehension or a lambda sees only globals, so the frame's variables are given as such."""
        return frame.f_globals if names is frame.f_globals else {**frame.f_globals, **names}

    declares_globals = any(isinstance(node, ast.Global) for node in tree.body)
    try:
        exec(compile(tree, "<debugger>", "exec"), frame.f_globals if declares_globals else visible(), names)
        return eval(compile(last, "<debugger>", "eval"), visible(), names) if last else None
    finally:
        write_back(frame)
