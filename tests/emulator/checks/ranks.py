"""Runs a check's body in a fresh process for each rank, on stock torch.

The processes are forks of a server that has imported torch but not touched CUDA, so a check starts in milliseconds.
They meet through files, so they need no port.
"""

import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import tempfile
import threading
import time
import traceback
from concurrent.futures import Future, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 60
BLOCKED_SECONDS = 0.3  # what has not ended by then counts as blocked
DEVICES = 4
PRELOADED = [__name__, "torch._dynamo", "torch.distributed.fsdp"]

needs_emulator = pytest.mark.skipif(
    "GPU_EMULATOR_DEVICES" not in os.environ,
    reason="needs the emulator: tests/emulator/run 4 python -m pytest tests/emulator",
)


def wait_until(condition):
    while not condition():  # the parent keeps the time
        time.sleep(0.005)


def in_background(function, *arguments):
    """Calls the function on a thread that uses the current device, and that may never end."""
    future, device = Future(), torch.cuda.current_device()

    def call():
        try:
            torch.cuda.set_device(device)
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def is_blocked(future, seconds=BLOCKED_SECONDS):
    return not wait([future], seconds).done


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cuda"))


def connected(group=None):
    dist.all_reduce(ones(8), group=group)
    torch.cuda.synchronize()
    return group


class Rank:
    def __init__(self, number, size, folder, report):
        self.number, self.size, self._folder, self._report = number, size, folder, report
        self._meetings = 0

    def init(self, *, device=None, own_host=False, eager=False):
        """Makes the default group. `eager` creates its communicator now, and later groups' by a split."""
        if own_host:
            os.environ["NCCL_HOSTID"] = f"host-{self.number}"
        device = torch.device("cuda", self.number if device is None else device)
        torch.cuda.set_device(device)
        store = dist.FileStore(str(self._folder / "store"))
        options = {"device_id": device} if eager else {}
        dist.init_process_group("nccl", store=store, rank=self.number, world_size=self.size, **options)

    def tell(self, event):
        (self._folder / event).touch()

    def wait_for(self, event):
        wait_until((self._folder / event).exists)

    def meet(self):
        self._meetings += 1
        self.tell(f"meeting-{self._meetings}-{self.number}")
        for other in range(self.size):
            self.wait_for(f"meeting-{self._meetings}-{other}")

    def die(self):
        """Passes the check and ends at once. The others can `wait_for("death")`."""
        self._report.send("dying")
        os.kill(os.getpid(), signal.SIGKILL)


def on_ranks(size, **environment):
    """Makes a test of a function whose first parameter is a `Rank`."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            with tempfile.TemporaryDirectory(dir=os.environ["GPU_EMULATOR_DIRECTORY"]) as folder:
                _run(body, parameters, size, environment, Path(folder))

        test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[1:])
        return needs_emulator(test)

    return decorate


def _run(body, parameters, size, environment, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    processes = {}
    try:
        for number in range(size):
            reader, writer = context.Pipe(duplex=False)
            check = (inspect.getfile(body), body.__name__, parameters)
            process = context.Process(target=_serve, args=(*check, environment, Rank(number, size, folder, writer)))
            process.start()
            writer.close()
            processes[reader] = (number, process)
        failure = _first_failure(dict(processes), folder)
    finally:
        for reader, (_, process) in processes.items():
            process.kill()
            process.join()
            reader.close()
    if failure:
        logs = [f"--- {log.name}\n{log.read_text()}" for log in sorted(folder.glob("*.log"))]
        pytest.fail("\n".join([failure, *logs]), pytrace=False)


def _first_failure(running, folder):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while running:
        ready = multiprocessing.connection.wait(running, deadline - time.monotonic())
        if not ready:
            return f"Ranks {[number for number, _ in running.values()]} still ran after {TIMEOUT_SECONDS} s."
        number, process = running.pop(ready[0])
        try:
            outcome = ready[0].recv()
        except EOFError:
            process.join()
            return f"Rank {number} ended with status {process.exitcode}."
        if outcome == "dying":
            process.join()
            (folder / "death").touch()
        elif outcome != "passed":
            return f"Rank {number} failed.\n{outcome}"
    return None


def _serve(path, name, parameters, environment, rank):
    log = os.open(rank._folder / f"rank-{rank.number}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _set_environment(rank._folder, environment)
    torch.set_num_threads(1)
    try:
        runpy.run_path(path)[name].__wrapped__(rank, **parameters)
        rank._report.send("passed")
    except BaseException:
        rank._report.send(traceback.format_exc())
    # The rank stays until it is killed, so that its end does not look like a fault to the others.
    multiprocessing.parent_process().join()
    os._exit(1)


def _set_environment(folder, wanted):
    for name in list(os.environ):
        if name.startswith(("NCCL_", "TORCH_NCCL_", "GPU_EMULATOR_", "CUDA_VISIBLE_DEVICES")):
            del os.environ[name]
    os.environ.update(
        GPU_EMULATOR_DIRECTORY=str(folder),
        GPU_EMULATOR_DEVICES=str(DEVICES),
        GLOO_SOCKET_IFNAME="lo",
        TORCH_FR_DUMP_TEMP_FILE=str(folder / "flight-record-"),
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",  # by default, torch ends the process at an error
    )
    os.environ.update(wanted)
