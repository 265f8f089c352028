"""The service of a rank of `nbdist run`. It is made in the middle of the script, when that has imported torch."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from nbdist._guard.backends.nccl import graphs
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.scripts import Script
from nbdist._rank.scripts.joining import Joining
from nbdist._rank.scripts.standalone import StandaloneScript
from nbdist._rank.service import Service
from nbdist._rank.transfers.transfer import Transfer
from nbdist._rank.uplink import Uplink
from nbdist._training import main_thread


class ScriptService(Service):
    def __init__(
        self,
        start: hosts.StartRank,
        scratch: Path,
        uplink: Uplink,
        kernel: Any,
        environment: dict[str, str],
        shell_variables: dict[str, Any],
    ) -> None:
        """`shell_variables` are those that the namespace had before the script."""
        super().__init__(start, scratch, uplink, kernel)
        self._shell_variables = shell_variables
        self._sketcher.count_as_built_in(shell_variables)
        self._joining = Joining(self._guard, environment, self._on_new_plan)
        if start.plan.guard and not self._guard.recording:
            uplink.send(hosts.Replanned(uplink.rank, dataclasses.replace(start.plan, guard=False)))

    def _occupy(self, plan: hosts.RankPlan) -> None:
        """The GPU and the variables are the script's to choose, so this waits for `_prepare_for_cells`."""

    def adopt(self, request: rq.RunCell, repair: rq.Repair, script: StandaloneScript, threads: Collection[int]) -> None:
        """Take on the running script, which has started these threads."""
        work = request.work
        assert isinstance(work, Script)
        self._script = script
        self._joining.begin(repair)
        self._rendezvous.joining = self._joining
        # The script runs in the engine's own task, which must never be cancelled, so `Cells` gets another.
        task = asyncio.ensure_future(asyncio.sleep(0))
        self._cells.adopt(request, task, StandaloneScript.run_code.__code__, threads)
        main_thread.install()
        self._recovery.begin_cell()
        script.guards.enter_context(self._debugging.running(request.cell, work))
        script.guards.enter_context(self._checks.checking(request.cell, work))
        script.guards.enter_context(self._profiler.following(request.cell, work))
        script.guards.enter_context(self._rendezvous.for_script(is_standalone=True))
        script.guards.enter_context(graphs.ending_open_capture())
        script.wait_for_operations = self._guard.finish_cell

    def end_script(self, request: rq.RunCell, error: BaseException | None) -> None:
        assert isinstance(request.work, Script)
        if request.work.standalone and request.work.standalone.is_kept:
            self._prepare_for_cells(self._script)
        self._cells.has_exited = error is None
        self._cells.end_adopted(request, error, partial(self._after_cell, request))

    def take_over_after(self, cell: int, error: BaseException | None, script: StandaloneScript) -> None:
        """For a rank whose script, if it had one, has ended without importing torch."""
        self._cells.cell = cell
        if error is not None:
            self._cells.last_failure = self._cells.last_failure_of_code = cell, error
        self._prepare_for_cells(script)

    def _prepare_for_cells(self, script: StandaloneScript) -> None:
        """Bind `rank`, `device` and the rest, wherever the script has not used the name."""
        self._joining.settle_device()
        self._scripts.imports = script.imports
        theirs = dict(self._namespace)
        with contextlib.suppress(RuntimeError):  # the script has spoiled its CUDA context, which a healing reports
            super()._occupy(self._guard.plan)
        self._namespace.update(self._bound | theirs)
        self._sketcher.count_as_built_in(self._shell_variables | self._bound)

    def _on_new_plan(self, plan: hosts.RankPlan) -> None:
        self._place(plan)
        self._transfer = Transfer(self._namespace, self._device)
        self._uplink.send(hosts.Replanned(plan.rank, plan))
