"""Sits in torch's dispatcher under every distributed operator, whoever calls it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from nbdist._guard import events, messages, rejections, signatures, waits
from nbdist._guard.backends import staging
from nbdist._guard.backends.nccl import connections, host_waits, launching
from nbdist._guard.backends.transports import OTHER, Gloo
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record, Transport
from nbdist._guard.signatures import Kind, digest
from nbdist._process.background import BackgroundCall
from nbdist._protocol import facts
from nbdist._torch import call_sites, fsdp_units, internals, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import moved

_LARGEST_BACKUP_BYTES = 1 << 20
_unbox_group, _unbox_work, _META = internals.unbox_group, internals.unbox_work, internals.META
_SHORTCUTS: dict[str, tuple[str, tuple[type, ...]]] = {
    "allreduce_": ("allreduce", (list, internals.c10d.AllreduceOptions)),
    "send": ("send", (list, int, int)),
    "recv_": ("recv", (list, int, int)),
}
"""For these operators, the method of a process group that calls each, and the types of its usual arguments."""


def install(guard: Guard) -> None:
    """Install the tap. If that fails, undo every patch and raise."""
    with patches.feature("guard"):
        if guard.recording and moved:
            raise AttributeError(f"torch has no {', '.join(moved)}")
        _unbox_group(internals.ProcessGroup(0, 1).boxed())  # if this fails, so would every operation
        for name, op in internals.distributed_operators().items():
            tap = Tap(guard, name, op)
            internals.intercept("c10d", name, _as_kernel(tap))
            if name in _SHORTCUTS:
                tap.install_shortcut(*_SHORTCUTS[name])
        waits.install(guard)
        launching.follow_batches(guard)
        if guard.gpu and guard.recording:
            host_waits.install(guard, guard.gpu)
    if reason := patches.failed().get("guard"):
        raise RuntimeError(reason)


def _as_kernel(tap: Tap) -> Any:
    def kernel(keys: Any, *arguments: Any, **named: Any) -> Any:
        return tap(keys, arguments, named, sys._getframe().f_back)

    return kernel


class Tap:
    def __init__(self, guard: Guard, name: str, op: Any) -> None:
        self._guard = guard
        self._name = name
        self._op = op
        self._below = internals.keys_below_intercept()
        self._kind = signatures.KINDS.get(name) or Kind(name.strip("_"), lambda a: ())
        position = {argument: index for index, argument in enumerate(internals.argument_names(op))}
        self._returns_tensors = internals.result_count(op) > 1
        self._group_at = position["process_group"]
        inputs = [index for argument, index in position.items() if argument.startswith(("input", "tensors"))]
        self._sent_at = inputs[0] if inputs and not name.startswith("recv") else None
        self._reduction_at = position.get("reduce_op")
        self._root_at = position.get("root_rank")
        self._async_at = position.get("async_op", sys.maxsize)
        self._reduces_in_place = self._kind.name in ("all_reduce", "reduce")
        self._has_splits = name.startswith("alltoall")
        # On torch 2.8, gloo aborts the process if a call of these operators is malformed.
        self._aborts_gloo = name in ("reduce_scatter_", "_reduce_scatter_base_")
        self._timeout_at = position.get("timeout", sys.maxsize)

    def __call__(self, keys: Any, a: Sequence[Any], named: dict[str, Any], caller: Any) -> Any:
        guard, at = self._guard, self._group_at
        group = guard.groups.get(_unbox_group(a[at]))
        sample = _sample(a)
        if group is None or sample is None or sample.is_meta or keys.has(_META):  # not ours, or only being traced
            return self._op.redispatch(keys & self._below, *a, **named)
        guard.check()
        if group.replacement is not None:
            a = (*a[:at], group.replacement, *a[at + 1 :])
        device = "cpu" if sample.is_cpu else sample.device.type
        transport = group.transports.get(device, OTHER)
        staged = device != "cpu" and transport.ignores_strides and self._name in staging.OPERATORS
        keys &= self._below
        if not (guard.recording or staged) or (transport.on_stream and self._name == "recv_any_source_"):
            return self._op.redispatch(keys, *a, **named)

        synchronous = len(a) > self._async_at and not a[self._async_at]
        stands_for_nccl = self._name == "barrier" and synchronous and group.has_nccl and not transport.on_stream
        if transport.on_stream:
            launching.require_own_gpu(guard, sample.device, f"{self._kind.name} was given a tensor")
        elif stands_for_nccl:  # code that was written for NCCL expects a barrier to wait for the GPU
            host_waits.await_current_stream(guard)
        if self._aborts_gloo and self._is_malformed(group, transport, a):
            raise RuntimeError(f"{self._kind.name} needs an input with a part of the output's size for each rank")
        reduction = None if self._reduction_at is None else internals.reduction_of(a[self._reduction_at], caller)
        record = self._describe(group, transport, device, a, reduction)
        record.code, record.line, record.issuer, native = call_sites.locate(caller)
        record.must_match = bool(record.issuer)
        if record.issuer == facts.FSDP:
            record.description = fsdp_units.unit_of(caller)
            record.signature = digest((record.signature, record.description))
        events.operation.emit(record, caller, a)
        if transport.on_stream:
            return self._launch(record, group, partial(self._op.redispatch, keys, *a, **named), a, synchronous, native)
        if len(a) > self._timeout_at and a[self._timeout_at] >= 0:
            record.timed = self._name != "monitored_barrier_" or not internals.is_default_timeout(a[3], caller)
        agreed = self._admit(record, group, a)
        if stands_for_nccl:  # after NCCL's own barrier, a batch may leave some of the ranks out
            connections.connect_group(guard, group, "barrier", [record])
        if self._name == "monitored_barrier_":
            return self._monitored_barrier(record, keys, a) if agreed else guard.refuse(record)
        try:
            out = staging.OPERATORS[self._name](record, group, a) if staged else self._op.redispatch(keys, *a, **named)
        except Exception:
            rejections.withdraw(guard, [record])
            raise
        if not agreed:
            guard.refuse(record)
        if (work := self._work_in(out)) is not None:
            guard.journal.attach(record, work)
        if native:
            waits.wait_for_native_caller(guard, record)
        return out

    def _launch(
        self, record: Record, group: Group, issue: Callable[[], Any], a: Sequence[Any], synchronous: bool, native: bool
    ) -> Any:
        guard, record.launched_by = self._guard, threading.get_ident()
        # A captured operation is compared at each replay.
        agreed = torch.cuda.is_current_stream_capturing() or self._admit(record, group, a)
        if group.batch is not None:
            if not agreed:
                guard.refuse(record)
            group.batch.append((record, issue))
            no_work = internals.Work.boxed(None)
            return (a[0], no_work) if self._returns_tensors else no_work
        if record.is_message and record.pair is None:  # a batch of one goes through the group's own communicator
            batch = launching.launch_batch(guard, group, [(record, issue)])
            return batch.boxed() if agreed else guard.refuse(record)
        out = work = None

        def call() -> Any:
            nonlocal out, work
            out = issue()
            return (work := self._work_in(out))

        queued = launching.launch(guard, group, [record], call, synchronous)
        if not agreed:
            guard.refuse(record)
        if native and queued and work is not None:
            waits.wait_for_native_caller(guard, queued)
        return out

    def _work_in(self, out: Any) -> Any:
        return _unbox_work(out[-1] if self._returns_tensors else out)

    def install_shortcut(self, method: str, usual_types: tuple[type, ...]) -> None:
        """Let a plain call on gloo skip the dispatcher, which costs as much as the guard does."""
        guard, dispatched = self._guard, getattr(internals.ProcessGroup, method)
        has_options = self._reduction_at is not None

        @untraced
        def shortcut(handle: Any, *given: Any, **named: Any) -> Any:
            group = guard.groups.get(handle)
            gloo = group and guard.recording and group.cpu_gloo
            is_usual = not named and tuple(map(type, given)) == usual_types
            if not (group and gloo and is_usual and internals.needs_no_dispatch(given[0])):
                return dispatched(handle, *given, **named)
            guard.check()
            a, options = (given[0], handle, *given[1:]), given[1] if has_options else None
            record = self._describe(group, group.transports["cpu"], "cpu", a, options and options.reduceOp.op.value)
            record.code, record.line, record.issuer, _ = call_sites.locate(caller := sys._getframe(1))
            record.must_match, record.options = bool(record.issuer), options
            events.operation.emit(record, caller, a)
            agreed = self._admit(record, group, a)
            try:
                work = getattr(gloo, method)(*given)
            except Exception:
                rejections.withdraw(guard, [record])
                raise
            if not agreed:
                guard.refuse(record)
            guard.journal.attach(record, work)
            return work

        patches.replace(internals.ProcessGroup, method, shortcut)

    def _describe(
        self, group: Group, transport: Transport, device: str, a: Sequence[Any], reduction: int | None
    ) -> Record:
        kind, members = self._kind, group.spec.members
        sending = None
        if events.sending.subscriptions:
            sending = events.sending.begin(None if self._sent_at is None else a[self._sent_at])
        order: tuple[int, ...] = ()
        if transport.ignores_strides:
            raw = kind.raw(a)
            if len(raw) > 1 or (raw and not (raw[0].layout is torch.strided and raw[0].is_contiguous())):
                order = signatures.memory_order(kind.name, raw, kind.apart)
        if kind.family == "message":
            record = messages.open_record(self._guard, group, transport, self._name, a)
        else:
            record = self._guard.journal.open(kind.name, group.gpu_channel if transport.on_stream else group.channel)
        record.transport, record.group, record.device = transport, group, device
        record.written = kind.written(a)
        tensors = kind.compared(a)
        counts: object = None
        if tensors:
            record.dtype = tensors[0].dtype
            if len(tensors) == 1:
                record.shapes, counts = (tensors[0].shape,), tensors[0].numel()
            else:
                record.shapes, counts = [tensor.shape for tensor in tensors], tuple(t.numel() for t in tensors)
        if order:
            record.order = order
        record.reduction = reduction
        if self._root_at is not None and 0 <= a[self._root_at] < len(members):
            record.root = members[a[self._root_at]]
        if record.root is not None or counts == 0 or (transport.on_stream and self._name == "send"):
            record.may_run_ahead = True
        if self._has_splits:
            record.transfers, counts = signatures.transfers(self._name, a, len(members)), None
        family = kind.family or self._name
        record.signature = digest((family, device, record.dtype, counts, order, record.reduction, record.root))
        if sending:
            sending.end(record)
        return record

    def _admit(self, record: Record, group: Group, a: Sequence[Any]) -> bool:
        """Compare the operation with the peers' and back its tensor up, before the backend sees it.

        Return False if it disagrees with a peer's, and may go on only so that the backend can reject it.
        """
        channel, ledger = record.channel, record.channel.ledger
        may_be_out_of_turn = record.any_source or (group.any_source and not record.transport.on_stream)
        if (not may_be_out_of_turn or messages.has_its_number(self._guard, group, record)) and ledger is not None:
            agreed = ledger.agree(channel, record.seq, record.signature)
            if agreed and record.transfers:
                agreed = ledger.agree_on_splits(channel, record.seq, group.rank, record.transfers)
            if not agreed and (
                self._is_malformed(group, record.transport, a) or not rejections.await_agreement(self._guard, record)
            ):
                return False
        if self._reduces_in_place and len(channel.members) > 2 and not (record.issuer or record.transport.on_stream):
            # The ranks that have arrived start to add into each other's tensors, which a retry would count twice.
            tensor = record.written[0]
            if tensor.layout is torch.strided and tensor.nbytes <= _LARGEST_BACKUP_BYTES:
                record.backup = tensor.detach().clone()
        return True

    def _is_malformed(self, group: Group, transport: Transport, a: Sequence[Any]) -> bool:
        """Whether gloo is sure to reject the call. NCCL checks less, and takes uneven sizes."""
        size = len(group.spec.members)
        no_root = self._root_at is not None and not 0 <= a[self._root_at] < size
        return isinstance(transport, Gloo) and (no_root or signatures.is_malformed(self._name, a, size))

    def _monitored_barrier(self, record: Record, keys: Any, a: Sequence[Any]) -> None:
        """Run monitored_barrier in the background, since it blocks inside the operator and has no Work."""
        timeout = a[3] if record.timed else int(internals.NEVER.total_seconds() * 1000)
        barrier = BackgroundCall(lambda: self._op.redispatch(keys, *a[:3], timeout, *a[4:]))
        self._guard.wait(record, lambda _, check: barrier.result(check))


def _sample(a: Sequence[Any]) -> torch.Tensor | None:
    """Return any tensor of the call. Only on the root does a gather have one among its outputs."""
    for argument in a[:2]:
        while type(argument) is list and argument:
            argument = argument[0]
        if isinstance(argument, torch.Tensor):
            return argument
    return None
