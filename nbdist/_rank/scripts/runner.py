"""Runs the scripts of `%dist_run`, on a rank that goes on with cells afterwards."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._protocol.scripts import Script
from nbdist._rank.rendezvous import Rendezvous
from nbdist._rank.scripts import execution, exiting, imports, interpreter, settings
from nbdist._rank.scripts.function_variables import FunctionVariables
from nbdist._rank.scripts.late_variables import LateVariables
from nbdist._rank.uplink import Uplink


class Runner:
    def __init__(self, guard: Guard, rendezvous: Rendezvous, uplink: Uplink, namespace: dict[str, Any]) -> None:
        self.imports = imports.Imports()
        self._guard = guard
        self._rendezvous = rendezvous
        self._uplink = uplink
        self._namespace = namespace
        self._function_variables = FunctionVariables(namespace, uplink.notice)

    def run_script(self, script: Script) -> None:
        """Run the script. Raise what it raises, unless that is an exit with status 0.

        The script's exit handlers wait for the pool's end, since they would tear down what later cells use.
        """
        threads = threading.enumerate()
        late_variables = LateVariables(self._uplink.notice)
        earlier = dict(self._namespace)

        def before_joining() -> None:
            late_variables.check()
            self._function_variables.hold_running_functions()

        with (
            contextlib.suppress(execution.ExitAtOnce),
            execution.as_main(script, self._guard.plan.local_rank, self._namespace, self.imports),
            self._function_variables.keeping(earlier),
            self._rendezvous.for_script(is_standalone=False, before_joining=before_joining),
            execution.catching_exit(execution.raise_exit_at_once),
            interpreter.own_signal_handlers(),
            interpreter.own_streams(),
            settings.put_back(on_change=self.imports.import_anew_next_time),
            settings.fresh_accelerate(),
            late_variables.watching(),
        ):
            execution.execute(script, self._namespace)
            exiting.join_threads(threads)
