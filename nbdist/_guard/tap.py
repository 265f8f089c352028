"""The path of every distributed operation: it is recorded, compared with the peers', and only then issued.

The tap sits in torch's dispatcher, so it sees an operation whoever calls it. A plain call on gloo enters the same path
one step earlier, from the group's method.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch

from nbdist._guard import events, messages, rejections, signatures, waits
from nbdist._guard.backends import staging
from nbdist._guard.backends.nccl import connections, host_waits, launching
from nbdist._guard.backends.transports import OTHER, Gloo
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record, Transport
from nbdist._guard.signatures import digest
from nbdist._process.background import BackgroundCall
from nbdist._protocol import facts
from nbdist._torch import c10d_operators, call_sites, dispatcher, fsdp_units, names, patches
from nbdist._torch.c10d_operators import Operator
from nbdist._torch.process_groups import ProcessGroup
from nbdist._torch.works import Work

_MAX_BACKUP_BYTES = 1 << 20


def install(guard: Guard) -> None:
    """Install the tap. If that fails, undo every patch and raise."""
    with patches.feature("guard"):
        if guard.recording and names.moved:
            raise AttributeError(f"torch has no {', '.join(names.moved)}")
        c10d_operators.require_unboxing()
        for operator in c10d_operators.operators().values():
            tap = Tap(guard, operator)
            operator.intercept(tap.kernel)
            if operator.method:
                operator.patch_method(tap.shortcut())
        waits.install(guard)
        launching.follow_batches(guard)
        if guard.gpu and guard.recording:
            host_waits.install(guard, guard.gpu)
    if reason := patches.failed().get("guard"):
        raise RuntimeError(reason)


class Tap:
    """Watches one operator. A call enters at `kernel` or `shortcut`, and passes `_open`, then `_issue` or `_launch`."""

    def __init__(self, guard: Guard, operator: Operator) -> None:
        self._guard = guard
        self._operator = operator
        self._keys_below = dispatcher.keys_below_intercept()
        self._reduces_in_place = operator.kind.name in ("all_reduce", "reduce")

    # The two entries

    def kernel(self, keys: Any, *given: Any, **named: Any) -> Any:
        """Take a call from the dispatcher."""
        guard = self._guard
        operator = self._operator
        arguments: Sequence[Any] = given
        group = guard.groups.get(c10d_operators.unbox_group(arguments[operator.group_at]))
        tensor = c10d_operators.any_tensor(arguments)
        if group is None or tensor is None or tensor.is_meta or keys.has(dispatcher.META):  # not ours, or only traced
            return operator.redispatch(keys & self._keys_below, *arguments, **named)
        guard.check()
        if group.replacement is not None:
            arguments = (*given[: operator.group_at], group.replacement, *given[operator.group_at + 1 :])
        device = "cpu" if tensor.is_cpu else tensor.device.type
        transport = group.transports.get(device, OTHER)
        keys &= self._keys_below
        call = partial(operator.redispatch, keys, *arguments, **named)
        is_staged = device != "cpu" and transport.ignores_strides and operator.name in staging.OPERATORS
        if not (guard.recording or is_staged):
            return call()
        if transport.on_stream and operator.takes_any_source:  # NCCL rejects it
            return call()

        is_synchronous = len(arguments) > operator.async_at and not arguments[operator.async_at]
        stands_for_nccl = operator.name == "barrier" and is_synchronous and group.has_nccl and not transport.on_stream
        if transport.on_stream:
            launching.require_own_gpu(guard, tensor.device, f"{operator.kind.name} was given a tensor")
        elif stands_for_nccl:  # code that was written for NCCL expects a barrier to wait for the GPU
            host_waits.await_current_stream(guard)
        if operator.aborts_gloo_if_malformed and self._is_malformed(group, transport, arguments):
            raise RuntimeError(f"{operator.kind.name} needs an input with a part of the output's size for each rank")

        caller = sys._getframe().f_back  # None on a thread of autograd's
        reduction = None
        if operator.reduction_at is not None:
            reduction = c10d_operators.reduction_of(arguments[operator.reduction_at], caller)
        record = self._open(group, transport, device, arguments, reduction, caller)
        if transport.on_stream:
            return self._launch(record, group, arguments, call, is_synchronous)
        if len(arguments) > operator.timeout_at and arguments[operator.timeout_at] >= 0:
            record.timed = True
        if record.name == "monitored_barrier":
            return self._monitored_barrier(record, group, keys, arguments, caller)
        if is_staged:
            call = partial(staging.OPERATORS[operator.name], record, group, arguments)
        return self._issue(record, group, arguments, call, stands_for_nccl)

    def shortcut(self) -> Callable[..., Any]:
        """Return a replacement for the group's method, by which a plain call on gloo skips the dispatcher.

        A round through the dispatcher and back to Python costs about as much as all the rest of the guard.
        """
        guard = self._guard
        name = self._operator.method
        usual_types = self._operator.usual_types
        has_options = self._operator.reduction_at is not None
        through_dispatcher = getattr(ProcessGroup, name)

        def method(handle: Any, *given: Any, **named: Any) -> Any:
            group = guard.groups.get(handle)
            gloo = group.cpu_gloo if group else None
            if group is None or gloo is None or not guard.recording:
                return through_dispatcher(handle, *given, **named)
            if named or tuple(map(type, given)) != usual_types or not dispatcher.needs_no_dispatch(given[0]):
                return through_dispatcher(handle, *given, **named)
            guard.check()
            arguments = (given[0], handle, *given[1:])  # as far as `_open` reads them, they are the kernel's
            options = given[1] if has_options else None
            reduction = None if options is None else options.reduceOp.op.value
            record = self._open(group, group.transports["cpu"], "cpu", arguments, reduction, sys._getframe(1))
            record.options = options
            return self._issue(record, group, arguments, partial(getattr(gloo, name), *given))

        return method

    # Recording

    def _open(
        self,
        group: Group,
        transport: Transport,
        device: str,
        arguments: Sequence[Any],
        reduction: int | None,
        caller: FrameType | None,
    ) -> Record:
        """Count the operation in its channel, describe it, and tell the subscribers."""
        operator = self._operator
        kind = operator.kind
        members = group.spec.members
        sending = None
        if events.sending.subscriptions:
            sending = events.sending.begin(None if operator.sent_at is None else arguments[operator.sent_at])

        # This may raise, so it comes before the operation is counted.
        order: tuple[int, ...] = ()
        if transport.ignores_strides and (raw := kind.raw(arguments)):
            is_plain = len(raw) == 1 and raw[0].layout is torch.strided and raw[0].is_contiguous()
            if not is_plain:
                order = signatures.memory_order(kind.name, raw, kind.sends_separately)

        if kind.family == "message":
            record = messages.open_record(self._guard, group, transport, operator, arguments)
        else:
            channel = group.gpu_channel if transport.on_stream else group.channel
            record = self._guard.journal.open(kind.name, channel)
        record.transport = transport
        record.group = group
        record.device = device
        record.written = kind.written(arguments)
        record.reduction = reduction
        if order:
            record.order = order

        counts: object = None
        if tensors := kind.compared(arguments):
            record.dtype = tensors[0].dtype
            if len(tensors) == 1:
                record.shapes = (tensors[0].shape,)
                counts = tensors[0].numel()
            else:
                record.shapes = [tensor.shape for tensor in tensors]
                counts = tuple(tensor.numel() for tensor in tensors)
        if operator.root_at is not None and 0 <= arguments[operator.root_at] < len(members):
            record.root = members[arguments[operator.root_at]]
        if record.root is not None or counts == 0 or (transport.on_stream and kind.name == "send"):
            record.may_run_ahead = True
        if operator.has_splits:
            record.transfers = c10d_operators.transfers(operator.name, arguments, len(members))
            counts = None  # they differ by rank, and are compared pair by pair
        family = kind.family or operator.name
        record.signature = digest((family, device, record.dtype, counts, order, reduction, record.root))
        if sending:
            sending.end(record)

        record.code, record.line, record.issuer, record.has_native_caller = call_sites.locate(caller)
        record.must_match = bool(record.issuer)
        if record.issuer == facts.FSDP:
            record.description = fsdp_units.unit_of(caller)
            record.signature = digest((record.signature, record.description))
        events.operation.emit(record, caller, arguments)
        return record

    # Comparing

    def _admit(self, record: Record, group: Group, arguments: Sequence[Any]) -> bool:
        """Compare the operation with the peers' and back its tensor up, before the backend sees it.

        Return False if it disagrees with a peer's, and may go on only so that the backend can reject it.
        """
        channel = record.channel
        ledger = channel.ledger
        has_its_number = True
        if record.any_source or (group.any_source and not record.transport.on_stream):
            has_its_number = messages.has_its_number(self._guard, group, record)
        if has_its_number and ledger is not None:
            agreed = ledger.agree(channel, record.seq, record.signature)
            if agreed and record.transfers:
                agreed = ledger.agree_on_splits(channel, record.seq, group.rank, record.transfers)
            if not agreed and not self._is_malformed(group, record.transport, arguments):
                agreed = rejections.await_agreement(self._guard, record)
            if not agreed:
                return False
        if self._reduces_in_place and len(channel.members) > 2 and not (record.issuer or record.transport.on_stream):
            # The ranks that have arrived start to add into each other's tensors, which a retry would count twice.
            tensor = record.written[0]
            if tensor.layout is torch.strided and tensor.nbytes <= _MAX_BACKUP_BYTES:
                record.backup = tensor.detach().clone()
        return True

    def _is_malformed(self, group: Group, transport: Transport, arguments: Sequence[Any]) -> bool:
        """Whether gloo is sure to reject the call. NCCL checks less, and takes uneven sizes."""
        if not isinstance(transport, Gloo):
            return False
        size = len(group.spec.members)
        root_at = self._operator.root_at
        if root_at is not None and not 0 <= arguments[root_at] < size:
            return True
        return c10d_operators.is_malformed(self._operator.name, arguments, size)

    # Issuing

    def _issue(
        self,
        record: Record,
        group: Group,
        arguments: Sequence[Any],
        call: Callable[[], Any],
        stands_for_nccl: bool = False,
    ) -> Any:
        """Hand the operation to a backend that runs on the host, and return what `call` returns."""
        guard = self._guard
        agreed = self._admit(record, group, arguments)
        if stands_for_nccl:  # after NCCL's own barrier, a batch may leave some of the ranks out
            connections.connect_group(guard, group, "barrier", [record])
        try:
            result = call()
        except Exception:
            rejections.withdraw(guard, [record])
            raise
        if not agreed:
            guard.refuse(record)
        work = result if isinstance(result, Work) else self._operator.work_in(result)
        if work is not None:
            guard.journal.attach(record, work)
        if record.has_native_caller:
            waits.wait_for_native_caller(guard, record)
        return result

    def _launch(
        self, record: Record, group: Group, arguments: Sequence[Any], call: Callable[[], Any], is_synchronous: bool
    ) -> Any:
        """Hand the operation to NCCL, or add it to the open batch. Return the kernel's result."""
        guard = self._guard
        record.launched_by = threading.get_ident()
        # A captured operation is compared at each replay.
        agreed = torch.cuda.is_current_stream_capturing() or self._admit(record, group, arguments)
        if group.batch is not None:
            if not agreed:
                guard.refuse(record)
            group.batch.append((record, call))
            return self._operator.result_without_work(arguments)
        if record.is_message and record.pair is None:  # a batch of one goes through the group's own communicator
            work_of_batch = launching.launch_batch(guard, group, [(record, call)])
            if not agreed:
                guard.refuse(record)
            return work_of_batch.boxed()
        result = None
        work = None

        def call_for_work() -> Any:
            nonlocal result, work
            result = call()
            work = self._operator.work_in(result)
            return work

        launch = launching.launch(guard, group, [record], call_for_work, is_synchronous)
        if not agreed:
            guard.refuse(record)
        if record.has_native_caller and launch and work is not None:
            waits.wait_for_native_caller(guard, launch)
        return result

    def _monitored_barrier(
        self, record: Record, group: Group, keys: Any, arguments: Sequence[Any], caller: FrameType | None
    ) -> None:
        """Run monitored_barrier in the background, since it blocks inside the operator and has no Work."""
        guard = self._guard
        operator = self._operator
        if record.timed and c10d_operators.is_default_timeout(arguments[operator.timeout_at], caller):
            record.timed = False
        if not self._admit(record, group, arguments):
            guard.refuse(record)
        if not record.timed:
            arguments = operator.with_endless_timeout(arguments)
        barrier = BackgroundCall(partial(operator.redispatch, keys, *arguments))
        guard.wait(record, how=partial(barrier.result, guard.check))
