"""Where a module keeps its parts, and the hooks on all modules.

The tables are read straight from the module, so none of the user's code runs. They are the module's own, not copies.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nbdist._process import after_import
from nbdist._process.events import Span
from nbdist._torch import patches
from nbdist._torch.compiler import call_untraced, run_eagerly

COMPILED_CHILD = "_orig_mod"
"""The child that torch.compile has wrapped."""

TRANSPARENT_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", COMPILED_CHILD)
"""The children to which torch's wrappers pass on the attributes that they lack."""

WRAPPED_CHILDREN = ("module", "_forward_module", *TRANSPARENT_CHILDREN)
"""Those, and the children that DDP and Lightning's Fabric wrap."""

BOOKKEEPING = frozenset(vars(torch.nn.Module()))
"""The attributes that every module has."""


def is_initialised(module: Any) -> bool:
    """Whether `Module.__init__` has run, which it has not if a constructor failed early."""
    return "_modules" in _attributes(module)


def children_of(module: Any) -> dict[str, Any]:
    table: dict[str, Any] = _attributes(module).get("_modules", {})
    return table


def own_parameters(module: Any) -> dict[str, Any]:
    table: dict[str, Any] = _attributes(module).get("_parameters", {})
    return table


def own_buffers(module: Any) -> dict[str, Any]:
    table: dict[str, Any] = _attributes(module).get("_buffers", {})
    return table


def unsaved_buffer_names(module: Any) -> set[str]:
    """Return the names of the buffers that `state_dict()` leaves out."""
    names: set[str] = _attributes(module)["_non_persistent_buffers_set"]
    return names


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether this is the result of `torch.compile(module)`, or has had `module.compile()`."""
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def _attributes(module: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes


def follow_loading(event: Span[[torch.nn.Module, object], Any]) -> None:
    with patches.feature("loading of weights"):
        original = torch.nn.Module.load_state_dict

        @functools.wraps(original)
        def load(module: torch.nn.Module, state_dict: Any, *arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(module, state_dict, *arguments, **named)
            ending = call_untraced(event.begin, module, state_dict)
            result = None
            try:
                result = original(module, state_dict, *arguments, **named)
                return result
            finally:
                call_untraced(ending.end, result)

        patches.replace(torch.nn.Module, "load_state_dict", run_eagerly(load))


@contextlib.contextmanager
def following_calls(event: Span[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], object]) -> Iterator[None]:
    """Emit the event around each call of a module, within the block.

    torch's global hooks do not serve: they see no keyword arguments, and make torch.compile warn.
    """
    original = torch.nn.Module.__call__

    def call(module: torch.nn.Module, /, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or event.is_idle:
            return original(module, *arguments, **named)
        ending = call_untraced(event.begin, module, arguments, named)
        output = None
        try:
            output = original(module, *arguments, **named)
            return output
        finally:
            call_untraced(ending.end, output)

    with (
        patches.temporary("calls of modules", torch.nn.Module, "__call__", run_eagerly(call)),
        _hidden_from_the_compiler(call, original),
    ):
        yield


@contextlib.contextmanager
def _hidden_from_the_compiler(wrapper: Any, original: Any) -> Iterator[None]:
    """Take the wrapper of `Module.__call__` off whenever torch.compile is at work.

    A graph that was traced through it would be guarded on it, and be compiled again once the wrapper is gone.
    """

    def swap(old: Any, new: Any, *_: object) -> None:
        if torch.nn.Module.__call__ is old:
            torch.nn.Module.__call__ = new  # type: ignore[method-assign]

    def follow_compiler() -> None:
        handler = sys.modules["torch._dynamo.callback"].callback_handler
        for callbacks, swapped in (
            (handler.start_callbacks, (wrapper, original)),
            (handler.end_callbacks, (original, wrapper)),
        ):
            callback = functools.partial(swap, *swapped)
            callbacks.append(callback)
            undo.callback(_discard, callbacks, callback)

    def correct_compilers_copy() -> None:
        """Dynamo remembers `Module.__call__` when it is imported, to notice patches of it."""
        utilities = vars(sys.modules["torch._dynamo.utils"])
        if utilities.get("unpatched_nn_module_call") is wrapper:
            utilities["unpatched_nn_module_call"] = original

    with contextlib.ExitStack() as undo:
        undo.callback(after_import.register("torch._dynamo.callback", follow_compiler))
        undo.callback(after_import.register("torch._dynamo.utils", correct_compilers_copy))
        yield


def _discard(callbacks: list[Any], callback: object) -> None:
    if callback in callbacks:  # torch.compiler.reset() clears them
        callbacks.remove(callback)
