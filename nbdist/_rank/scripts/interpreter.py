"""Hides the engine and its shell from a script, so that it finds the interpreter as Python starts it."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbdist._guard.backends.nccl.evidence import PROBE_SIGNAL
from nbdist._guard.stack_dumps import DUMP_SIGNAL

_PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SIGNS_OF_A_NOTEBOOK = ("IPython", "ipykernel")


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(owner, name, value)


@contextlib.contextmanager
def without_event_loop() -> Iterator[None]:
    """A cell runs in a task of the engine's loop, where `asyncio.run` would refuse to start."""
    loop, task, own = asyncio.get_running_loop(), asyncio.current_task(), asyncio.new_event_loop()
    assert task is not None
    asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(own)
    try:
        yield
    finally:
        if not own.is_running():  # a thread of the script's may still be running it
            own.close()
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        asyncio._enter_task(loop, task)


@contextlib.contextmanager
def without_shell() -> Iterator[None]:
    """Libraries that find IPython take the process for a notebook, and display what they would have printed."""
    with contextlib.ExitStack() as undo:
        for kind in type(InteractiveShell.instance()).__mro__:
            if vars(kind).get("_instance") is not None:
                undo.enter_context(replaced(kind, _instance=None))
        names = vars(builtins)
        taken: dict[str, Any] = {
            name: names.pop(name) for name in ("__IPYTHON__", "display", "get_ipython") if name in names
        }
        undo.callback(lambda: names.update(taken))
        undo.callback(_return_modules, _take_modules())
        yield


def _take_modules() -> dict[str, ModuleType]:
    """The engine holds on to what it uses. A script that imports them gets copies of its own, with no shell."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _SIGNS_OF_A_NOTEBOOK}


def _return_modules(modules: dict[str, ModuleType]) -> None:
    _take_modules()  # a part of the script's copy would not fit the rank's
    sys.modules.update(modules)


@contextlib.contextmanager
def own_signal_handlers() -> Iterator[None]:
    """A handler that outlived its script would act on some later cell."""
    earlier = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


def ignore_signals() -> None:
    """For a script that has ended: its process would be gone, so no handler of its own may run any more."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    for number in {*handled, *_PASSED_ON} - {DUMP_SIGNAL, PROBE_SIGNAL}:
        signal.signal(number, signal.SIG_DFL if number in (signal.SIGTERM, signal.SIGCHLD) else signal.SIG_IGN)


def unbuffer_output(one_stream: bool) -> None:
    """torchrun starts `python -u`. Python chose the encoding for stdin as it would have for stdout."""
    if one_stream:
        os.dup2(1, 2)
    model: Any = sys.__stdin__
    for descriptor, name, errors in ((1, "stdout", model.errors), (2, "stderr", "backslashreplace")):
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, model.encoding, errors, write_through=True)
        vars(stream)["mode"] = "w"
        vars(sys).update({name: stream, f"__{name}__": stream})
