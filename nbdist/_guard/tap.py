"""The path of every distributed operation: it is recorded, compared with the peers', and only then issued.

The tap sits in torch's dispatcher, so it sees an operation whoever calls it. A plain call from Python enters the same
path earlier, from the group's method or from the object of a functional collective.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

from nbdist._guard import events, messages, patterns, rejections, signatures, waits
from nbdist._guard.backends import staging
from nbdist._guard.backends.nccl import connections, host_waits, launching
from nbdist._guard.backends.transports import OTHER, Gloo
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record, Transport
from nbdist._process.background import BackgroundCall
from nbdist._protocol import facts
from nbdist._torch import (
    c10d_operators,
    call_sites,
    dispatcher,
    fsdp_units,
    functional_collectives,
    group_hooks,
    names,
    patches,
    versions,
)
from nbdist._torch.c10d_operators import Methods, Operator
from nbdist._torch.function_modes import hidden_from_modes

_MAX_BACKUP_BYTES = 1 << 20


def install(guard: Guard) -> None:
    """Install the tap. If that fails, undo every patch and raise."""
    with patches.feature("guard"):
        if guard.recording and names.moved:
            raise AttributeError(f"torch has no {', '.join(names.moved)}")
        c10d_operators.require_unboxing()
        taps = {name: Tap(guard, operator) for name, operator in c10d_operators.operators().items()}
        for name, operator in c10d_operators.operators().items():
            operator.intercept(hidden_from_modes(taps[name].kernel))
            operator.patch_methods(taps[name].shortcut)
        group_hooks.follow()
        waits.install(guard)
        launching.follow_batches(guard)
        if guard.gpu and guard.recording:
            host_waits.install(guard, guard.gpu)
    if reason := patches.failed().get("guard"):
        raise RuntimeError(reason)
    if guard.recording and versions.is_tested(torch.__version__):  # another release may do more in those operators
        with patches.feature("functional collectives"):
            functional_collectives.patch("wait_tensor", waits.wait_tensor_shortcut(guard))
            for name, (operator_name, count, prepare) in functional_collectives.COLLECTIVES.items():
                functional_collectives.patch(name, taps[operator_name].functional_shortcut(count, prepare))


class Tap:
    """Watches one operator. A call enters at `kernel` or a shortcut, and passes `_open`, then `_issue` or `_launch`."""

    def __init__(self, guard: Guard, operator: Operator) -> None:
        self._guard = guard
        self._operator = operator
        self._keys_below = dispatcher.keys_below_intercept()
        self._keeps_backups = guard.plan.heals and operator.kind.name in ("all_reduce", "reduce")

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
        if stands_for_nccl:  # code that was written for NCCL expects a barrier to wait for the GPU
            host_waits.await_current_stream(guard)

        caller = sys._getframe(1).f_back  # beyond `hidden_from_modes`. It is None on a thread of autograd's
        reduction = None
        if operator.reduction_at is not None:
            reduction = c10d_operators.reduction_of(arguments[operator.reduction_at], caller)
        record = self._open(group, transport, device, tensor, arguments, reduction, caller)
        if transport.on_stream:
            result = self._launch(record, group, arguments, call, is_synchronous)
            return operator.as_kernels_result(result, arguments)
        if len(arguments) > operator.timeout_at and arguments[operator.timeout_at] >= 0:
            record.timed = True
        if record.name == "monitored_barrier":
            return self._monitored_barrier(record, group, keys, arguments, caller)
        if is_staged:
            call = partial(staging.OPERATORS[operator.name], record, group, arguments)
        return self._issue(record, group, arguments, call, stands_for_nccl)

    def shortcut(self, methods: Methods, through_dispatcher: Callable[..., Any]) -> Callable[..., Any]:
        """Return a replacement for the group's method, by which a call with plain tensors skips the dispatcher.

        A round through the dispatcher and back to Python costs about as much as all the rest of the guard.
        """
        guard = self._guard
        backend_method = attrgetter(methods.of_backend)
        usual_types = methods.usual_types
        takes_a_list = usual_types[0] is list
        has_options = self._operator.kind.family != "message"
        has_reduction = self._operator.reduction_at is not None

        def method(handle: Any, *given: Any, **named: Any) -> Any:
            group = guard.groups.get(handle)
            if group is None or named or not guard.recording or tuple(map(type, given)) != usual_types:
                return through_dispatcher(handle, *given, **named)
            # As far as the guard reads them, `arguments` are the kernel's.
            if takes_a_list:
                tensor = given[0][0] if len(given[0]) == 1 else None
                device = dispatcher.plain_device(tensor)
                arguments = (given[0], handle) + given[1:]  # noqa: RUF005, which would take twice as long
            else:
                tensor = given[0]
                device = dispatcher.plain_device(tensor)
                if dispatcher.plain_device(given[1]) != device:
                    return through_dispatcher(handle, *given)
                arguments = (tensor, given[1], handle) + given[2:]  # noqa: RUF005
            backend = group.direct.get(device)
            if backend is None or dispatcher.is_watched():
                return through_dispatcher(handle, *given)
            guard.check()
            transport = group.transports[device]
            options = given[-1]
            reduction = int(options.reduceOp.op) if has_reduction else None
            record = self._open(group, transport, device, tensor, arguments, reduction, sys._getframe(1))
            call = partial(backend_method(backend), *given)
            if transport.on_stream:
                return self._launch(record, group, arguments, call, has_options and not options.asyncOp)
            if has_options:
                record.options = options
            return self._issue(record, group, arguments, call)

        return method

    def functional_shortcut(self, count: int, prepare: functional_collectives.Prepare) -> Callable[..., Any]:
        """Return the like for a functional collective, which has `count` arguments and comes to this operator."""
        guard = self._guard

        def collective(through_dispatcher: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
            if named or len(given) != count or functional_collectives.is_transformed() or dispatcher.is_watched():
                return through_dispatcher(*given, **named)
            tensor = given[0]
            device = dispatcher.plain_device(tensor)
            if not (device and functional_collectives.is_plain_input(tensor)):
                return through_dispatcher(*given)
            group = guard.groups.get(functional_collectives.group_of(given[-1]))
            if group is None or group.batch is not None or device not in group.direct:
                return through_dispatcher(*given)
            guard.check()
            issue = prepare(group.direct[device], len(group.spec.members), *given[:-1])
            if issue is None:
                return through_dispatcher(*given)
            output, arguments, reduction, call = issue
            transport = group.transports[device]
            record = self._open(group, transport, device, tensor, arguments, reduction, sys._getframe(1))
            if transport.on_stream:
                work = self._launch(record, group, arguments, call, is_synchronous=False)
            else:
                work = self._issue(record, group, arguments, call)
            functional_collectives.register_work(output, work)
            return output

        return collective

    # Recording

    def _open(
        self,
        group: Group,
        transport: Transport,
        device: str,
        tensor: Any,
        arguments: Sequence[Any],
        reduction: int | None,
        caller: FrameType | None,
    ) -> Record:
        """Count the operation in its channel, and tell the subscribers. `tensor` is any one of the call's."""
        guard = self._guard
        operator = self._operator
        kind = operator.kind

        # Whatever may raise comes before the operation is counted.
        if transport.on_stream:
            if guard.gpu is None or tensor.device != guard.gpu.device:
                launching.require_own_gpu(guard, tensor.device, f"{kind.name} was given a tensor")
        elif operator.aborts_gloo_if_malformed and self._is_malformed(group, transport, arguments):
            raise RuntimeError(f"{kind.name} needs an input with a part of the output's size for each rank")
        order: tuple[int, ...] = ()
        if transport.ignores_strides or (transport.on_stream and operator.is_raw_on_nccl):
            raw = kind.raw(arguments)
            for each in raw:
                if each.layout is not torch.strided or not each.is_contiguous():
                    if transport.ignores_strides or not c10d_operators.is_rejected_on_nccl(operator.name, each):
                        order = signatures.memory_order(kind.name, raw, kind.sends_separately)
                    break
        sending = None
        if events.sending.subscriptions:
            sending = events.sending.begin(None if operator.sent_at is None else arguments[operator.sent_at])

        tensors = kind.compared(arguments)
        frame, issuer, has_native_caller = call_sites.find_issuer(caller)
        key = (
            operator,
            group.channel,
            transport,
            device,
            tensors[0].dtype if tensors else None,
            (tensors[0].shape,) if len(tensors) == 1 else tuple(each.shape for each in tensors),
            order,
            reduction,
            arguments[operator.address_at],
            group.batch is None and not group.is_bound,
            None if frame is None else (id(frame.f_code), frame.f_lasti),
            issuer,
            has_native_caller,
            fsdp_units.unit_of(caller) if issuer is facts.FSDP else "",
        )
        journal = guard.journal
        pattern = journal.patterns.get(key)
        if pattern is None:
            pattern = patterns.describe(guard, group, patterns.Call._make(key), frame)
            if not pattern.any_source:  # each of those has a channel of its own
                journal.add_pattern(key, pattern)

        record = journal.post(pattern)
        record.written = kind.written(arguments)
        if operator.has_splits:
            record.transfers = c10d_operators.transfers(operator.name, arguments, len(group.spec.members))
        if sending:
            sending.end(record)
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
        if self._keeps_backups and len(channel.members) > 2 and not (record.issuer or record.transport.on_stream):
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
        work = self._operator.work_in(result)
        if work is not None:
            guard.journal.attach(record, work)
        if record.has_native_caller:
            waits.wait_for_native_caller(guard, record)
        return result

    def _launch(
        self, record: Record, group: Group, arguments: Sequence[Any], call: Callable[[], Any], is_synchronous: bool
    ) -> Any:
        """Hand the operation to NCCL, or add it to the open batch. Return what `call` returns, a Work, or None."""
        guard = self._guard
        record.launched_by = threading.get_ident()
        is_captured = torch.cuda.is_current_stream_capturing()  # then it is compared at each replay
        agreed = is_captured or self._admit(record, group, arguments)
        if group.batch is not None:
            if not agreed:
                guard.refuse(record)
            group.batch.append((record, call))
            return None
        work_in = self._operator.work_in
        if record.is_message and record.pair is None:  # a batch of one goes through the group's own communicator
            result = launching.launch_batch(guard, group, [(record, call)])
        else:
            result = launching.launch(guard, group, (record,), call, work_in, is_synchronous, is_captured)
        if not agreed:
            guard.refuse(record)
        if record.has_native_caller and guard.gpu and (launch := guard.gpu.launch_of(work_in(result))):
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
