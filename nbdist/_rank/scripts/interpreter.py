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

from nbdist._process.stack_dumps import DUMP_SIGNAL, PROBE_SIGNAL
from nbdist._rank.uplink import flush_output

_PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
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
def with_event_loop(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Show the engine's loop again, to the rank's own code that runs in the middle of a script."""
    scripts_own = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(scripts_own)


class HiddenShell:
    """Libraries that find IPython take the process for a notebook, and display what they would have printed."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for kind in type(InteractiveShell.instance()).__mro__:
                if vars(kind).get("_instance") is not None:
                    undo.enter_context(replaced(kind, _instance=None))
            names = vars(builtins)
            taken: dict[str, Any] = {
                name: names.pop(name) for name in ("__IPYTHON__", "display", "get_ipython") if name in names
            }
            undo.callback(lambda: names.update(taken))
            self._modules = _swap_modules({})
            undo.callback(lambda: _swap_modules(self._modules))
            yield

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Within the block, an import finds the rank's IPython again."""
        scripts_own = _swap_modules(self._modules)
        try:
            yield
        finally:
            self._modules = _swap_modules(scripts_own)


def _swap_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Put these in the place of IPython's modules, and return those.

    The engine holds on to what it uses. A script that imports them gets copies of its own, with no shell.
    """
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _SIGNS_OF_A_NOTEBOOK]
    taken = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return taken


def signal_handlers() -> dict[int, Any]:
    """Return each signal's handler, except those that native code has installed."""
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {number: handler for number, handler in handlers.items() if handler is not None}


@contextlib.contextmanager
def own_signal_handlers() -> Iterator[None]:
    """A handler, an alarm or a mask that outlived its script would act on some later cell."""
    earlier = signal_handlers()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    idle_timers = [timer for timer in _TIMERS if not any(signal.getitimer(timer))]
    try:
        yield
    finally:
        for timer in idle_timers:
            signal.setitimer(timer, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        for number, handler in earlier.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextlib.contextmanager
def own_streams() -> Iterator[None]:
    """A script may send its output to a file, or silence all ranks but one. Later cells must be heard again."""
    copies = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with replaced(sys, stdin=sys.stdin, stdout=sys.stdout, stderr=sys.stderr):
            try:
                yield
            finally:
                flush_output()
    finally:
        for descriptor, copy in copies.items():
            os.dup2(copy, descriptor)
            os.close(copy)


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
