"""Makes gloo on the CPU behave as NCCL does, under the guard's real NCCL transport. It is a stand-in, not NCCL.

- A call returns before it runs. Operations run in order per communicator, after all that the main stream waits for.
- Waiting only orders the main stream, and a synchronous call has no Work. The host blocks later, in `.item()`,
  where no signal reaches it. Since CPU kernels run at once, a library's own wait blocks in that way too.
- A barrier blocks inside the call.
- Nothing fails. When a peer has gone, the operation hangs until an abort, and then completes with wrong values.
- Batched send and recv are coalesced into one Work, without the dispatcher. A batch left open spoils the thread.
"""

import signal
import sys
import threading
import traceback
import warnings
import weakref

import torch
import torch.distributed as dist

from nbdist._protocol.facts import cell_label
from nbdist._worker.guard import internals, transports
from nbdist._worker.guard.errands import Errand

_PASSED_THROUGH = ("/nbdist/", "/_ops.py", "/c10d_logger.py", "/distributed_c10d.py", __file__)
_native_wait, _native_is_completed = internals.native_wait, dist.Work.is_completed
_library = torch.library.Library("c10d", "IMPL")
_GLOO = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)  # the same backend, by a kernel that we have not replaced
current_stream = "main"
"""A test sets another to hide the waits from the guard, as FSDP's side streams do."""
_main_stream = []
_recent = []
_last_launch = {}
_batches = {}
_aborted = {}
_launches = weakref.WeakKeyDictionary()


class Launch:
    """What NCCL starts as one kernel."""

    def __init__(self, group, peer, calls, result):
        self.done = threading.Event()
        self.future = torch.futures.Future()
        work = torch._C._distributed_c10d._create_work_from_future(self.future)
        self.host_needs_result = not _called_from_a_cell()
        backend = internals.native_backend(group, torch.device("cpu"))
        aborted = _aborted.setdefault(backend, threading.Event())
        after = [*_main_stream, *filter(None, [_last_launch.get((backend, peer))])]
        _last_launch[backend, peer] = self.done
        future, done = self.future, self.done

        def run():
            for earlier in after:
                earlier.wait()
            try:
                for work in [] if aborted.is_set() else [call() for call in calls]:
                    _native_wait(work)
            except RuntimeError:
                aborted.wait()
            done.set()
            future.set_result(result)

        Errand(run)
        _launches[work] = self
        _recent[:] = [*_recent[-255:], work]  # a Work keeps its Python object only while Python holds it


class Mark:
    def __init__(self):
        self._events = list(_main_stream)

    def query(self):
        return all(event.is_set() for event in self._events)


class StandIn(transports.Nccl):
    def current_stream(self):
        return current_stream

    def is_main_stream(self, stream):
        return stream == "main"

    def mark(self):
        return Mark()

    def recording_graph(self):
        return False

    def sever(self, backends):
        for backend in backends:
            _aborted.setdefault(backend, threading.Event()).set()
        transports.Gloo().sever(backends)


def synchronize():
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        for event in list(_main_stream):
            event.wait()
        _main_stream[:] = [event for event in _main_stream if not event.is_set()]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _called_from_a_cell():
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if "_object" in function or function == "barrier":
            return False
        if not any(part in file for part in _PASSED_THROUGH):
            return cell_label(file) is not None
    return False


def _kernel(op):
    names, barrier = internals.argument_names(op), "barrier" in op.name()

    def kernel(keys, *arguments):
        named = dict(zip(names, arguments, strict=False))
        group, written = dist.ProcessGroup.unbox(named["process_group"]), arguments[0]

        def call():
            with torch.inference_mode():
                out = op.redispatch(_GLOO, *arguments)
            return dist.Work.unbox(out[-1] if isinstance(out, tuple) else out)

        work = None
        if group in _batches:
            _batches[group].append(call)
        else:
            assert not _batches, "NCCL would queue this in a batch that was never closed"
            launch = Launch(group, named.get("dst", named.get("src")), [call], written)
            if named.get("async_op") is False and (barrier or not launch.host_needs_result):
                _main_stream.append(launch.done)
                if barrier:
                    synchronize()
            else:
                work = _recent[-1]
        return (written, dist.Work.boxed(work)) if len(op._schema.returns) == 2 else dist.Work.boxed(work)

    return kernel


def _wait(work, *timeout):
    if (launch := _launches.get(work)) is None:
        return _native_wait(work, *timeout)
    _main_stream.append(launch.done)
    if launch.host_needs_result:
        synchronize()
    return True


def _end_coalescing(group, device):
    Launch(group, None, _batches.pop(group), None)
    return _recent[-1]


def _after_synchronizing(read):
    def method(*arguments):
        if threading.current_thread() is threading.main_thread():
            synchronize()
        return read(*arguments)

    return method


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name, op in internals.distributed_operators():
            if name != "monitored_barrier_":
                _library.impl(name, _kernel(op), "CPU", with_keyset=True)
    transports.TRANSPORTS["gloo"] = StandIn()
    internals.native_wait = _wait
    dist.Work.is_completed = lambda work: (
        _launches[work].done.is_set() if work in _launches else _native_is_completed(work)
    )
    dist.ProcessGroupGloo.supports_coalescing = True
    dist.ProcessGroup._start_coalescing = lambda group, device: _batches.__setitem__(group, [])
    dist.ProcessGroup._end_coalescing = _end_coalescing
    for name in ("item", "tolist"):
        setattr(torch.Tensor, name, _after_synchronizing(getattr(torch.Tensor, name)))
