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

from nbdist._process.event_loops import own_event_loop
from nbdist._process.stack_dumps import DUMP_SIGNAL, PROBE_SIGNAL
from nbdist._rank.uplink import flush_output

_PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_BUILTINS_OF_IPYTHON = ("__IPYTHON__", "display", "get_ipython")
_SIGNS_OF_A_NOTEBOOK = ("IPython", "ipykernel")


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Set these attributes within the block."""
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
    """Give the script a loop that is not running, in place of the engine's, so that it may call `asyncio.run`."""
    engines_loop = asyncio.get_running_loop()
    with own_event_loop() as own:
        asyncio.set_event_loop(own)
        try:
            yield
        finally:
            asyncio.set_event_loop(engines_loop)


class HiddenShell:
    """Hides IPython. Libraries that find it take the process for a notebook, and display what they would print."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for kind in type(InteractiveShell.instance()).__mro__:
                if vars(kind).get("_instance") is not None:
                    undo.enter_context(replaced(kind, _instance=None))
            names = vars(builtins)
            taken = {name: names.pop(name) for name in _BUILTINS_OF_IPYTHON if name in names}
            undo.callback(names.update, taken)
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
    """Put the handlers, timers and mask back after the block, or they would act on some later cell."""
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
    """Put the standard streams back after the block. A script may send them to a file, or silence most ranks."""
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
    """Keep the handlers of a script that has ended from running. Under torchrun its process would be gone."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    for number in {*handled, *_PASSED_ON} - {DUMP_SIGNAL, PROBE_SIGNAL}:
        signal.signal(number, signal.SIG_DFL if number in (signal.SIGTERM, signal.SIGCHLD) else signal.SIG_IGN)


def unbuffer_output(one_stream: bool) -> None:
    """Make the streams unbuffered, since torchrun starts `python -u`."""
    if one_stream:
        os.dup2(1, 2)
    stdin: Any = sys.__stdin__  # Python chose its encoding as it would have for stdout
    for descriptor, name, errors in ((1, "stdout", stdin.errors), (2, "stderr", "backslashreplace")):
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, stdin.encoding, errors, write_through=True)
        vars(stream)["mode"] = "w"
        vars(sys).update({name: stream, f"__{name}__": stream})
