"""Answers the coordinator's requests on one rank."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import store_waits
from nbdist._guard.backends.nccl import graphs
from nbdist._guard.guard import Guard
from nbdist._process import borrowed_frames, log, stack_copies
from nbdist._process.scope import names_in_functions, scope_of
from nbdist._process.threads import main_thread_id
from nbdist._protocol import debugging, recovering, saves
from nbdist._protocol import requests as rq
from nbdist._protocol.environment import EnvironmentChanges
from nbdist._protocol.hosts import RankPlan, StartRank
from nbdist._protocol.message import unknown
from nbdist._protocol.scripts import Script
from nbdist._rank import child_processes
from nbdist._rank.cells import Cells
from nbdist._rank.clues.collector import Collector
from nbdist._rank.compare import compare_expression
from nbdist._rank.debugging import prompts
from nbdist._rank.debugging.target import Target
from nbdist._rank.evidence.outside_waits import OutsideWaits
from nbdist._rank.evidence.timelines import Timelines
from nbdist._rank.ipython import notebook_magics
from nbdist._rank.ipython.context_variables import ContextVariables
from nbdist._rank.own_failures import OwnFailures
from nbdist._rank.pauser import Pauser
from nbdist._rank.peeking import Peeker
from nbdist._rank.rendezvous import Rendezvous
from nbdist._rank.scripts.runner import Runner
from nbdist._rank.transfers.transfer import Transfer
from nbdist._rank.uplink import Uplink
from nbdist._torch import compiler_config, process_groups
from nbdist._training import events, hooks, main_thread, subscribers
from nbdist._training.checks.engine import CheckEngine
from nbdist._training.checks.stopping.verdicts import CheckFailed
from nbdist._training.loaders import Loaders
from nbdist._training.looks import look
from nbdist._training.models.state import TrainingState
from nbdist._training.pausing.setting_aside import set_aside
from nbdist._training.pausing.turns import Turns
from nbdist._training.profile.profiler import Profiler
from nbdist._training.recovery import copying, refill, resetting
from nbdist._training.recovery.healing import Recovery
from nbdist._training.recovery.sketches import Sketcher
from nbdist._training.recovery.variables import Variables
from nbdist._training.saves.saver import Saver
from nbdist._training.steps import Steps
from nbdist._training.values.finder import Found
from nbdist._training.verify.verifier import Verifier

_ONLY_IN_CELLS = "ranks communicate only in cells, where a hang can be explained: use %%distributed"


class Service:
    def __init__(self, start: StartRank, scratch: Path, uplink: Uplink, kernel: Any) -> None:
        plan = start.plan
        self._kernel = kernel
        self._uplink = uplink
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._place(plan)
        self._occupy(plan)
        self._context = ContextVariables()
        self._guard = Guard(plan, start.services, scratch, uplink.notice)
        self._steps = Steps(takes_samples=plan.heals)
        self._sketcher = Sketcher(self._namespace, self._steps)
        self._loaders = Loaders()
        self._own_failures = OwnFailures(uplink.notice)
        self._follow_training()
        self._recovery = Recovery(self._guard, self._namespace, self._steps)
        self._checks = CheckEngine(self._guard, self._steps, self._loaders, self._search, uplink.send)
        self._checks.install()
        self._profiler = Profiler(self._guard, self._namespace, uplink.send)
        self._profiler.install()
        self._rendezvous = Rendezvous(self._guard, uplink)
        self._rendezvous.install()
        stacks = scratch / f"stacks-of-children-{plan.rank}"
        clues = Collector(self._guard.journal, self._loaders)
        clues.install()
        self._cells = Cells(
            self._guard,
            uplink,
            self._namespace,
            self._steps,
            OutsideWaits(stacks),
            clues,
            self._own_failures,
            Timelines(self._guard, self._profiler.phases_between),
        )
        self._scripts = Runner(self._guard, self._rendezvous, uplink, self._namespace)
        self.pauser = Pauser(self._guard, self._cells, self._steps, self._set_aside)
        self.peeker = Peeker(self._guard, self._namespace)
        self._transfer = Transfer(self._namespace, self._device)
        self._saver = Saver(self._guard, scratch, self._steps, self._namespace)
        self._verifier = Verifier(self._guard, self._steps, self._namespace)
        child_processes.install(scratch, stacks, runs_cells=plan.heals)
        store_waits.install()
        compiler_config.install()
        self._debugging = Target(self._guard, uplink, self._cells.snapshot)
        prompts.install(uplink, self._debugging.update_tracing)
        notebook_magics.install(kernel.shell)
        self._own_failures.tell_of_new_ones()

    def _follow_training(self) -> None:
        """Install the hooks of training's events, and the subscribers that last as long as the rank."""
        steps = self._steps
        hooks.install(steps, self._loaders)
        Turns(steps, self._guard.journal).install()
        resetting.install()
        look.refuse_training()
        subscribers.install_all(subscribers.Rank(self._guard, steps, self._namespace, self._uplink.notice))
        if self._guard.plan.heals:
            events.before_step.subscribe(lambda optimizer: self._uplink.note_training(), "A restart may be slower")

    def _place(self, plan: RankPlan) -> None:
        self._device = torch.device(plan.device)
        self._bound = {
            "torch": torch,
            "dist": dist,
            "rank": plan.rank,
            "world_size": plan.world_size,
            "local_rank": plan.local_rank,
            "device": self._device,
            "gpu_id": self._device.index,
        }

    def _occupy(self, plan: RankPlan) -> None:
        """Take the GPU, and bind the variables that every cell finds. Under `nbdist run` both are the script's."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._namespace.update(self._bound)
        self._namespace.update(__rank__=plan.rank, __world_size__=plan.world_size)  # as in nbdistributed

    def answer_urgent(self, request: rq.UrgentRequest) -> object:
        """Answer on the control thread, also while a cell runs."""
        try:
            return self._answer_urgent(request)
        finally:
            borrowed_frames.give_back()

    def _answer_urgent(self, request: rq.UrgentRequest) -> object:
        match request:
            case rq.Observe():
                if self._cells.watcher and self._cells.is_running:
                    self.peeker.sample(self._cells.watcher)
                return self._cells.snapshot(request)
            case rq.ListTensors():
                return self._cells.tensors(request)
            case rq.GetTimeline():
                return self._cells.timeline()
            case rq.RecordSteps():
                return self._profiler.record_steps(request)
            case rq.HasName(name):
                return name in self._namespace
            case rq.ListNames(prefix):
                return self._names_beginning_with(prefix)
            case rq.Interrupt(cell):
                self._cells.interrupt(cell)
            case rq.Hold():
                self.pauser.request(None)
                return self._cells.hold(request)
            case rq.Pause():
                return self.pauser.request(request)
            case rq.CancelPause():
                self.pauser.request(None)
            case rq.Freeze(generation):
                self._recovery.freeze(generation)
            case rq.WaiveHold():
                if self._guard.gpu:
                    self._guard.gpu.waive_optional_waits()
            case rq.Release(generation):
                self._guard.release_through(generation)
            case rq.Answer(text):
                self._uplink.answer(text)
            case debugging.Poll() | debugging.Move() | debugging.Disconnect() | debugging.Ask():
                return self._debugging.answer(request)
            case rq.WakeMainThread():
                main_thread.wake()
            case rq.PingControl() | rq.HandlesSigterm():  # the second is for scripts, whose own service answers it
                pass
            case _:
                raise unknown(request)
        return None

    def _names_beginning_with(self, prefix: str) -> list[str]:
        """List the user's variables, with those of the running functions."""
        of_ipython = self._kernel.shell.user_ns_hidden
        names = {name for name in list(self._namespace) if name not in of_ipython}
        names.update(names_in_functions(borrowed_frames.keep(stack_copies.innermost(main_thread_id()))))
        return sorted(name for name in names if name.startswith(prefix))

    async def answer(
        self, request: rq.MainThreadRequest, buffers: Sequence[memoryview]
    ) -> tuple[object, Sequence[memoryview]]:
        """Answer on the main thread, between cells or inside a paused one. Return the reply and its buffers."""
        reply: object = None
        if not self.pauser.frame:  # during a pause, the paused cell's context variables are inherited
            self._context.restore()
        match request:
            case rq.RunCell(cell, rq.Resume()) if self.pauser.frame and cell > self._cells.cell:
                self._recovery.begin_cell()
                self.pauser.resume(request)
            case rq.RunCell():
                await self._cells.run(request, self._work, partial(self._after_cell, request))
            case rq.GetHealingState():
                reply = self._healing_state()
            case rq.Repair():
                reply = self._repair(request)
            case recovering.TakeSurvey():
                reply = self._recovery.survey()
            case recovering.ListVariables(unchecked):
                reply = self._variables().describe(unchecked)
            case saves.CheckSave(order):
                reply = self._saver.check(order)
            case saves.ListSaves():
                reply = self._saver.find(request)
            case saves.Restore():
                reply = self._saver.check_restore(request)
            case rq.Pack():
                reply = self._transfer.pack(request)
            case rq.Fetch():
                return None, self._transfer.fetch(request)
            case rq.Expect(sizes):
                self._transfer.expect(sizes)
            case rq.Deliver(chunk):
                self._transfer.deliver(chunk, buffers)
            case rq.Unpack():
                self._transfer.unpack(request, buffers)
            case rq.ResolveTransfer():
                self._transfer.resolve(request)
                self._send_sketches()
            case rq.Complete(code, cursor):
                reply = self._kernel.do_complete(code, cursor)
            case rq.Inspect(code, cursor, detail):
                reply = self._kernel.do_inspect(code, cursor, detail)
            case rq.WidgetMessage(type, content, attached):
                self._kernel.shell_handlers[type](None, None, {"content": content, "buffers": attached, "header": {}})
            case rq.Quit():
                self._quit()
            case rq.Ping() | rq.AwaitScript():  # the second is for scripts, whose own service answers it
                pass
            case _:
                raise unknown(request)
        return reply, ()

    @contextlib.contextmanager
    def outside_cells(self) -> Iterator[None]:
        """For the user's code that no verdict covers, which therefore must not wait for a peer or for input."""
        self._uplink.outside_cells = True
        group_count = process_groups.group_count()
        try:
            with self._guard.refusing_operations(_ONLY_IN_CELLS):
                yield
        finally:
            self._uplink.outside_cells = False
            process_groups.set_group_count(group_count)  # torch has counted a group that was refused
            self._send_sketches()

    def _search(self) -> Iterator[Found]:
        """Search the notebook's variables for models, and then, if the caller goes on, the running functions' too."""
        yield Found(self._namespace)
        yield Found(scope_of(sys._getframe(), self._namespace))

    @contextlib.contextmanager
    def _set_aside(self, frame: FrameType) -> Iterator[str]:
        resetting.begin_cell(self._steps)
        self._send_sketches()
        bound = {**self._bound, "get_ipython": self._kernel.shell.get_ipython}
        with (
            events.cell_set_aside(),
            set_aside(frame, self._namespace, bound, self._device, self._uplink.notice) as remark,
        ):
            yield remark

    async def _work(self, request: rq.RunCell) -> object:
        """Do a cell's work, and return its value."""
        main_thread.install()  # anew, since a script that has ended leaves every signal ignored
        self._recovery.begin_cell()
        self._verifier.forget()
        match request.work:
            case Script() as script:
                with (
                    self._debugging.running(request.cell, script),
                    self._checks.checking(request.cell, script),
                    self._profiler.following(request.cell, script),
                ):
                    self._run_script(script)
            case rq.Code() as code:
                self._saver.begin_cell()
                with (
                    self._context.keeping_changes(),
                    self._saver.periodically(code.save, self._uplink.notice),
                    self._debugging.running(request.cell, code),
                    self._checks.checking(request.cell, code),
                    self._profiler.following(request.cell, code),
                    graphs.ending_open_capture(),
                ):
                    error = await self._kernel.shell.run_notebook_cell(request.cell, code)
                    if error is not None:
                        raise error
            case recovering.CopyParts() as copies:
                self._saver.before_recovery()
                return copying.copy_parts(copies, self._namespace, self._steps)
            case recovering.Refill() as wanted:
                return refill.refill(wanted, self._variables(), self._namespace, self._device)
            case saves.SaveOrder() as order:
                self._saver.save(order)
            case saves.Restore() as restore:
                self._saver.restore(restore)
            case rq.Debug(cell):
                failed_in, error = self._cells.last_failure_of_code or (0, None)
                prompts.post_mortem(self._uplink, error if failed_in == cell else None, self._namespace)
            case rq.Compare(expression):
                return compare_expression(expression, self._namespace, self._device, self._guard, request.cell)
            case rq.Verify() as verify:
                return self._verifier.verify(verify, request.cell)
            case rq.Pack() as pack:
                return self._transfer.pack(pack)
            case rq.Resume() | None:  # the paused cell has ended meanwhile, or this rank has no part in the cell
                pass
            case other:
                raise unknown(other)
        return None

    def _run_script(self, script: Script) -> None:
        if isinstance(script.surroundings, EnvironmentChanges):
            self._kernel.shell.follower.follow(script.surroundings)
        with graphs.ending_open_capture():
            self._scripts.run_script(script)

    def _after_cell(self, request: rq.RunCell, failed: bool) -> None:
        self.pauser.after_cell()
        prompts.stop_tracing()
        self._guard.after_cell()
        self._recovery.after_cell()
        self._rendezvous.after_cell()
        work = request.work
        is_the_last = isinstance(work, Script) and work.standalone and not work.standalone.is_kept
        if not is_the_last:
            has_mended = isinstance(work, (recovering.CopyParts, recovering.Refill, saves.Restore))
            self._send_sketches(failed, thorough=failed or has_mended)

    def _send_sketches(self, failed: bool = False, thorough: bool = False) -> None:
        """Send a summary of each variable that has changed, from which a later recovery knows what differed."""
        with log.swallowing("sketch the variables"):  # a lost GPU, for one, must not fail the cell here
            may_read_gpu = not failed and self._has_an_idle_gpu()
            changed = self._sketcher.take(self._cells.cell, may_read_gpu, failed, thorough)
            if changed:
                self._uplink.send(recovering.Sketched(self._uplink.rank, self._cells.cell, changed))

    def _has_an_idle_gpu(self) -> bool:
        """Whether the GPU can be read at once. One that is still at work would make the cell wait, perhaps for good."""
        gpu = self._guard.gpu
        if self._device.type != "cuda" or self._guard.broken or (gpu and gpu.busy):
            return False
        return torch.cuda.current_stream().query()

    def _variables(self) -> Variables:
        return Variables(self._sketcher.variables(), TrainingState(self._namespace, self._steps))

    def _repair(self, request: rq.Repair) -> rq.Repaired:
        if self._verifier.was_cut_short:  # it puts its gradients back by itself, and has touched no others
            request = dataclasses.replace(request, clear_gradients=())
        failed_in, error = self._cells.last_failure or (0, None)
        expects_nan = failed_in == self._cells.cell and isinstance(error, CheckFailed)
        repaired = self._recovery.repair(request, self._verifier.keeping_gradients(), expects_nan)
        if request.saves:
            with log.swallowing("list the saves"):  # a folder that cannot be read must not stop the healing
                return dataclasses.replace(repaired, saves=self._saver.find(request.saves))
        return repaired

    def _healing_state(self) -> rq.HealingState:
        guard = self._guard
        recovery = self._recovery
        snapshot = self._cells.snapshot()
        release_has_ended = guard.release_has_ended
        failed_in, error = self._cells.last_failure or (0, None)
        mid_step, accumulation = recovery.mid_step(error if failed_in == snapshot.cell else None)
        return rq.HealingState(
            snapshot,
            groups=tuple(group.describe() for group in guard.groups.values()),
            mid_step=mid_step,
            has_trained=resetting.has_trained(self._steps),
            issuers_on_gpu=frozenset(recovery.issuers_on_gpu()),
            accumulation=accumulation,
            release_has_ended=release_has_ended,
            gpu_is_lost=(release_has_ended or not guard.released) and recovery.gpu_is_lost(),
        )

    def _quit(self) -> None:
        """Do what the end of a script would: flush the user's open files, and run the exit handlers."""
        for value in list(self._namespace.values()):
            with log.swallowing("flush a file of the user's"):
                if isinstance(value, io.IOBase) and not value.closed:
                    value.flush()
        atexit._run_exitfuncs()
