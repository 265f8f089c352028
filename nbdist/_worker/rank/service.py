"""Answers the kernel's requests on one rank."""

from __future__ import annotations

import atexit
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol import requests as rq
from nbdist._protocol.hosts import StartRank
from nbdist._worker.guard import divergence, models
from nbdist._worker.guard.guard import Guard
from nbdist._worker.guard.nccl import graphs
from nbdist._worker.guard.recovery import Recovery
from nbdist._worker.rank import child_processes, debugger
from nbdist._worker.rank.cells import Cells
from nbdist._worker.rank.compare import compare
from nbdist._worker.rank.rendezvous import Rendezvous
from nbdist._worker.rank.transfer import Transfer
from nbdist._worker.rank.uplink import Uplink


class Service:
    def __init__(self, start: StartRank, scratch: Path, uplink: Uplink, kernel: Any) -> None:
        plan = start.plan
        self._kernel = kernel
        self._uplink = uplink
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._device = torch.device(plan.device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        bound = {"torch": torch, "dist": dist, "rank": plan.rank, "world_size": plan.world_size}
        self._namespace.update(bound, local_rank=plan.local_rank, device=self._device, gpu_id=self._device.index)
        self._namespace.update(__rank__=plan.rank, __world_size__=plan.world_size)  # as in nbdistributed
        self._built_in = set(self._namespace)
        self._guard = Guard(plan, start.services, scratch)
        self._recovery = Recovery(self._guard, self._namespace)
        self._rendezvous = Rendezvous(self._guard, uplink)
        self._rendezvous.install()
        self._cells = Cells(self._guard, uplink, self._namespace)
        self._transfer = Transfer(self._namespace, self._device)
        child_processes.install(scratch)
        debugger.install(uplink)

    def answer_urgent(self, request: object) -> object:
        """On the control thread."""
        match request:
            case rq.Observe():
                return self._cells.snapshot()
            case rq.ListTensors():
                return self._cells.tensors(request)
            case rq.GetTimeline():
                return self._cells.timeline()
            case rq.HasName(name):
                return name in self._namespace
            case rq.Interrupt(cell):
                self._cells.interrupt(cell)
            case rq.Freeze(generation):
                self._guard.freeze(generation)
            case rq.WaiveHold() if self._guard.gpu:
                self._guard.gpu.waive_optional_waits()
            case rq.Release(generation):
                self._guard.release_through(generation)
            case rq.Answer(text):
                self._uplink.answer(text)
        return None

    async def answer(self, request: object, buffers: Sequence[memoryview]) -> tuple[object, Sequence[memoryview]]:
        """On the main thread, between cells."""
        reply: object = None
        match request:
            case rq.RunCell():
                await self._cells.run(request, self._work, self._after_cell)
            case rq.TakeStock():
                reply = self._stock()
            case rq.Repair():
                reply = self._recovery.repair(request)
            case rq.Pack():
                reply = self._transfer.pack(request)
            case rq.Fetch():
                return None, self._transfer.fetch(request)
            case rq.Unpack():
                self._transfer.unpack(request, buffers)
            case rq.Settle():
                self._transfer.settle(request)
            case rq.Complete(code, cursor):
                reply = self._kernel.do_complete(code, cursor)
            case rq.Inspect(code, cursor, detail):
                reply = self._kernel.do_inspect(code, cursor, detail)
            case rq.WidgetMessage(type, content, attached):
                self._kernel.shell_handlers[type](None, None, {"content": content, "buffers": attached, "header": {}})
            case rq.Quit():
                self._quit()
        return reply, ()

    async def _work(self, request: rq.RunCell) -> object:
        self._recovery.begin_cell()
        match request.work:
            case rq.Code() as code:
                if (error := await self._kernel.shell.run_notebook_cell(request.cell, code)) is not None:
                    graphs.end_open_capture()
                    raise error
            case rq.Debug(cell):
                failed_in, error = self._cells.last_failure or (0, None)
                debugger.post_mortem(self._uplink, error if failed_in == cell else None, self._namespace)
            case rq.Compare(expression):
                return compare(expression, self._namespace, self._device)
            case rq.Pack() as pack:
                return self._transfer.pack(pack)
        return None

    def _after_cell(self) -> None:
        debugger.stop_tracing()
        self._guard.after_cell()
        self._rendezvous.after_cell()

    def _stock(self) -> rq.Stock:
        names = [name for name in self._namespace if name not in self._built_in and not name.startswith("_")]
        sharded = tuple(name for name in names if divergence.is_sharded(self._namespace[name]))
        variables = tuple(name for name in names if type(self._namespace[name]) is not type(torch))
        groups = tuple(group.describe() for group in self._guard.groups.values())
        ended = self._guard.release_has_ended
        more = frozenset(self._recovery.vias_on_gpu()), models.accumulation_counts()
        gpu = (ended or not self._guard.released) and self._recovery.gpu_is_lost(), ended
        return rq.Stock(self._cells.snapshot(), groups, *self._recovery.disturbed(), variables, sharded, *more, *gpu)

    def _quit(self) -> None:
        for value in list(self._namespace.values()):
            with contextlib.suppress(Exception):
                if isinstance(value, io.IOBase):
                    value.flush()
        atexit._run_exitfuncs()
