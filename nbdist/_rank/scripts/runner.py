"""One script on one rank, from its first line to its exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from nbdist._guard.guard import Guard
from nbdist._protocol.scripts import Script, Standalone
from nbdist._rank import failures
from nbdist._rank.cells import Cells
from nbdist._rank.rendezvous import Rendezvous
from nbdist._rank.scripts import exiting, imports, interpreter, main_module, settings
from nbdist._rank.uplink import Uplink, flush_output

_exit_process = os._exit


class _ExitAtOnce(BaseException):
    """Stands for `os._exit(0)` on a rank that must keep its variables."""


class Runner:
    def __init__(
        self,
        guard: Guard,
        cells: Cells,
        rendezvous: Rendezvous,
        uplink: Uplink,
        namespace: dict[str, Any],
        scratch: Path,
        environment: dict[str, str],
    ) -> None:
        self._guard = guard
        self._cells = cells
        self._rendezvous = rendezvous
        self._uplink = uplink
        self._namespace = namespace
        self._scratch = scratch
        self._environment = environment
        self._imports = imports.Imports()
        self._pid = os.getpid()

    def run_script(self, script: Script) -> None:
        """Raises what the script raises, unless that is an exit with status 0."""
        local_rank = str(self._guard.plan.local_rank)
        arguments = [argument.replace("${local_rank}", local_rank) for argument in script.arguments]
        argv = ["-m" if script.is_module else script.target, *arguments]
        command = [sys.executable, "-u", *["-m"] * script.is_module, script.target, *arguments]
        with (
            contextlib.suppress(_ExitAtOnce),
            interpreter.replaced(sys, argv=argv, orig_argv=command, excepthook=sys.__excepthook__),
            interpreter.without_event_loop(),
            main_module.emptied(self._namespace),
            self._imports.from_folder(main_module.first_on_path(script)),
            self._rendezvous.for_script(script.standalone),
            self._catching_exit(script.standalone),
        ):
            if script.is_module:
                imports.count_as_the_users(script.target)
            if script.standalone:
                self._run_standalone(script, script.standalone)
            else:
                self._run_on_a_pool(script)

    def _run_on_a_pool(self, script: Script) -> None:
        """The script's exit handlers wait for the pool's end, since they would tear down what later cells use."""
        threads = threading.enumerate()
        with (
            interpreter.own_signal_handlers(),
            settings.put_back(on_change=self._imports.import_anew_next_time),
            settings.fresh_accelerate(),
        ):
            self._execute(script)
            exiting.join_threads(threads)

    def _run_standalone(self, script: Script, standalone: Standalone) -> None:
        self._uplink.pass_output_unchanged()
        interpreter.unbuffer_output(standalone.one_stream)
        folder = Path(standalone.error_folder or self._scratch / "errors", str(self._guard.plan.rank))
        folder.mkdir(parents=True, exist_ok=True)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(
            self._environment | dict(standalone.environment), TORCHELASTIC_ERROR_FILE=str(folder / "error.json")
        )
        if not standalone.is_kept:
            self._cells.stop_signal = signal.SIGTERM  # as torchrun sends it to the peers of a rank that has failed
        exit = exiting.Exit(self._namespace)
        try:
            with interpreter.without_shell():
                self._execute(script)
                exit.run_handlers()
            self._guard.finish_cell()
        except _ExitAtOnce:
            atexit._clear()
            self._cells.has_exited = True
            raise
        except BaseException:
            exit.flush_files()  # the report must not wait for the exit handlers, which run when the pool ends
            raise
        finally:
            interpreter.ignore_signals()
        self._cells.has_exited = True
        if standalone.is_kept:
            exit.flush_files()
            atexit.register(exit.drop_variables)
        else:
            exit.drop_variables()

    def _execute(self, script: Script) -> None:
        try:
            main_module.execute(script, self._namespace)
        except SystemExit as error:
            if error.code not in (None, 0):
                raise error from None  # as in Python, an exit shows no exception that led to it
        except Exception as error:
            if sys.excepthook is not sys.__excepthook__ and not failures.was_released(error):
                with contextlib.suppress(Exception):  # the script's own hook must not hide its error
                    sys.excepthook(type(error), error, error.__traceback__)
            raise
        if os.getpid() != self._pid:  # a forked child that has run to the script's end
            flush_output()
            _exit_process(0)

    @contextlib.contextmanager
    def _catching_exit(self, standalone: Standalone | None) -> Iterator[None]:
        """`os._exit(0)` is a success. Were the process to end, its peers would see only a broken connection."""

        def exit_at_once(status: int) -> NoReturn:
            if status or os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
                _exit_process(status)
            if standalone is None or standalone.is_kept:
                raise _ExitAtOnce
            self._report_exit_and_block()

        with interpreter.replaced(os, _exit=exit_at_once):
            yield

    def _report_exit_and_block(self) -> NoReturn:
        """Report the exit and block until the job ends, so that none of the script's `finally` blocks runs."""
        interpreter.ignore_signals()
        self._cells.end_as_exited()
        while True:
            signal.pause()
