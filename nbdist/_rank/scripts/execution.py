"""Runs a script's code as Python would: what `nbdist run` and `%dist_run` have in common."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nbdist._process import log
from nbdist._protocol.scripts import Script
from nbdist._rank.evidence import tracebacks
from nbdist._rank.scripts import imports, interpreter, main_module
from nbdist._rank.uplink import flush_output

_exit_process = os._exit


class ExitAtOnce(BaseException):
    """Stands for `os._exit(0)` on a rank that must keep its variables."""


@contextlib.contextmanager
def as_main(script: Script, local_rank: int, namespace: dict[str, Any], modules: imports.Imports) -> Iterator[None]:
    """Give the script its command line, an empty `__main__`, and its own folder to import from."""
    arguments = [argument.replace("${local_rank}", str(local_rank)) for argument in script.arguments]
    if script.is_module:
        argv = ["-m", *arguments]
        command = [sys.executable, "-u", "-m", script.target, *arguments]
    else:
        argv = [script.target, *arguments]
        command = [sys.executable, "-u", *argv]
    with (
        interpreter.replaced(sys, argv=argv, orig_argv=command, excepthook=sys.__excepthook__),
        interpreter.without_event_loop(),
        main_module.emptied(namespace),
        modules.from_folder(main_module.first_on_path(script)),
    ):
        if script.is_module:
            imports.count_as_the_users(script.target)
        yield


def execute(script: Script, namespace: dict[str, Any]) -> None:
    """Run the script. Raise what it raises, unless that is an exit with status 0."""
    pid = os.getpid()
    try:
        main_module.execute(script, namespace)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise error from None  # as in Python, an exit shows no exception that led to it
    except Exception as error:
        if sys.excepthook is not sys.__excepthook__ and not tracebacks.was_released(error):
            with log.swallowing("call the script's excepthook"):  # it must not hide the script's error
                sys.excepthook(type(error), error, error.__traceback__)
        raise
    if os.getpid() != pid:  # a forked child that has run to the script's end
        flush_output()
        _exit_process(0)


@contextlib.contextmanager
def catching_exit(instead: Callable[[], NoReturn]) -> Iterator[None]:
    """Call `instead` for `os._exit(0)`. That is a success, but its peers would see only a broken connection."""
    pid = os.getpid()

    def exit_at_once(status: int) -> NoReturn:
        if status or os.getpid() != pid or threading.current_thread() is not threading.main_thread():
            _exit_process(status)
        instead()

    with interpreter.replaced(os, _exit=exit_at_once):
        yield


def raise_exit_at_once() -> NoReturn:
    raise ExitAtOnce
