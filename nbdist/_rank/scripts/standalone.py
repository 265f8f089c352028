"""The script of `nbdist run` on one rank, from its first line to its exit. It has the process to itself."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nbdist._process import log, signal_log
from nbdist._process.environment import set_environment
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.scripts import Script, Standalone
from nbdist._rank.evidence import tracebacks
from nbdist._rank.scripts import execution, exiting, imports, interpreter
from nbdist._rank.uplink import Uplink, flush_output

Watch = Callable[[], AbstractContextManager[None]]
Report = Callable[[BaseException | None], None]


class StandaloneScript:
    def __init__(
        self, plan: RankPlan, scratch: Path, uplink: Uplink, namespace: dict[str, Any], environment: dict[str, str]
    ) -> None:
        self.imports = imports.Imports()
        self.guards = contextlib.ExitStack()
        """The contexts that the rank enters in the middle of the script, and that end with it."""
        self.wait_for_operations: Callable[[], None] = lambda: None
        self._plan = plan
        self._scratch = scratch
        self._uplink = uplink
        self._namespace = namespace
        self._environment = environment
        self._shell = interpreter.HiddenShell()
        self._has_failed = False
        self._sigterm_handler: Any = None
        """The one that the script had at its end."""
        self._pid = os.getpid()

    def run(self, script: Script, standalone: Standalone, watch: Watch, report: Report) -> None:
        """Run the script inside `watch`, and `report` its error or None. Only for a kept job does this return."""
        if standalone.commands:
            own = standalone.commands[self._plan.rank]
            script = dataclasses.replace(script, target=own.target, arguments=own.arguments, is_module=own.is_module)
            standalone = dataclasses.replace(standalone, one_stream=own.one_stream)
        signal_log.begin(signal_log.path_of(self._scratch, self._plan.rank))
        self._uplink.begin_script()
        interpreter.unbuffer_output(standalone.one_stream)
        self._exit = exiting.Exit(self._namespace)
        on_exit = execution.raise_exit_at_once if standalone.is_kept else partial(self._exit_at_once, report)
        with (
            execution.as_main(script, self._plan.local_rank, self._namespace, self.imports),
            execution.catching_exit(on_exit),
            self._shell.hidden(),
        ):
            error = self.run_code(script, standalone, watch)
            if not standalone.is_kept:
                self._exit_for_good(error, report)
        self._exit.flush_files()
        atexit.register(self._exit.drop_variables)
        report(error)
        self._uplink.end_script()

    def run_code(self, script: Script, standalone: Standalone, watch: Watch) -> BaseException | None:
        """Return what the script raises. Ctrl-C raises KeyboardInterrupt only inside this function."""
        try:
            with self.guards:
                try:
                    self._set_environment(standalone)
                    with watch():
                        execution.execute(script, self._namespace)
                        self._exit.run_handlers()
                    self.wait_for_operations()
                except execution.ExitAtOnce:
                    atexit._clear()
                finally:
                    self._end_forked_child(sys.exc_info()[1])
                    self._sigterm_handler = signal.getsignal(signal.SIGTERM)
                    interpreter.ignore_signals()
        except BaseException as error:
            return error
        return None

    @contextlib.contextmanager
    def as_the_rank(self) -> Iterator[None]:
        """Let nbdist's own imports in the middle of the script find the rank's modules."""
        with self._shell.shown(), self.imports.as_the_rank(), self._exit.sparing_finalizers():
            yield

    def _set_environment(self, standalone: Standalone) -> None:
        folder = Path(standalone.error_folder or self._scratch / "errors", str(self._plan.rank))
        folder.mkdir(parents=True, exist_ok=True)
        set_environment(self._environment)
        error_file = self._plan.environment.get("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))
        os.environ.update(standalone.environment, TORCHELASTIC_ERROR_FILE=error_file)
        tempfile.tempdir = None  # the script may set TMPDIR too

    def _end_forked_child(self, error: BaseException | None) -> None:
        """End a child of os.fork() that has raised out of the script, or it would go on as the rank."""
        if os.getpid() == self._pid:
            return
        status = error.code if isinstance(error, SystemExit) else None
        if not isinstance(status, int):
            traceback.print_exc()
            status = 1
        flush_output()
        os._exit(status)

    def _exit_for_good(self, error: BaseException | None, report: Report) -> NoReturn:
        """Report the script's end, and do what Python does at its exit, short of ending the process."""
        if error is None:
            self._exit.drop_variables()
            report(None)
            self._wait_to_be_ended()
        self._exit.flush_files()
        self._has_failed = True
        is_casualty = tracebacks.was_released(error) or tracebacks.describe(error).induced == "peer"
        if not is_casualty:  # torchrun signals only the peers of the rank that has failed
            signal.signal(signal.SIGTERM, lambda *_: None)
            self._uplink.begin_exit()
        report(error)  # first, since the verdict must not wait for the exit handlers
        try:
            if is_casualty and self._sigterm_handler is not None:
                signal.signal(signal.SIGTERM, self._sigterm_handler)
            self._exit.run_handlers()
            traceback.clear_frames(error.__traceback__)
            self._exit.drop_variables()
        except BaseException:  # the rank must come to its end whatever a handler does
            log.logger.exception("Could not finish the exit of a failed script")
        self._wait_to_be_ended()

    def _exit_at_once(self, report: Report) -> NoReturn:
        """Stand in for `os._exit(0)`, after which none of the script's `finally` blocks may run."""
        interpreter.ignore_signals()
        if not self._has_failed:  # an exit handler may call it after an error
            report(None)
        self._wait_to_be_ended()

    def _wait_to_be_ended(self) -> NoReturn:
        """Stay until the job's end, since the rank's record of operations may yet explain a peer's hang."""
        interpreter.ignore_signals()
        self._uplink.end_script()
        while True:
            signal.pause()
