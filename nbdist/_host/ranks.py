"""One rank's process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from nbdist._host.capture import Capture
from nbdist._host.children import ChildSpec, describe_exit
from nbdist._host.passthrough import Passthrough
from nbdist._host.script_processes import ScriptProcesses, Stage
from nbdist._machine import limits
from nbdist._process import signal_log, stack_dumps, trail_files
from nbdist._protocol import hosts
from nbdist._protocol.facts import Death, Frame
from nbdist._transport import wire

_PIPE_BYTES = 1 << 16
_STAGES = {hosts.SCRIPT_BEGINS: Stage.RUNNING, hosts.SCRIPT_EXITS: Stage.EXITING, hosts.SCRIPT_ENDS: Stage.NO_SCRIPT}


def _open_channels() -> list[int]:
    """Open two pipes and a pair of sockets. If one fails, close the others."""
    ends: list[int] = []
    try:
        ends += os.pipe()
        ends += os.pipe()
        return ends + [end.detach() for end in socket.socketpair()]
    except OSError:
        for end in ends:
            os.close(end)
        raise


class RankProcess:
    """Owns the rank's output pipes, so that its last words outlive it."""

    def __init__(
        self,
        start: hosts.StartRank,
        settings: hosts.Prepare,
        scratch: Path,
        send: Callable[[bytes], None],
        on_training: Callable[[], None],
    ) -> None:
        self.rank = start.plan.rank
        self.pid = 0
        self.script: ScriptProcesses | None = None
        """Set under `nbdist run`."""
        self._seconds_for_handlers = settings.seconds_for_handlers
        self._start = start
        self._send = send
        self._on_training = on_training
        self._scratch = scratch
        self._dump_file = scratch / f"rank-{self.rank}.stack"
        self._signal_log = signal_log.path_of(scratch, self.rank)
        self._stack_request: stack_dumps.StackRequest | None = None
        self._for_cells = Capture(
            scratch / f"rank-{self.rank}.log",
            settings.output_budget,
            lambda stream, text: self._tell(hosts.Text(self.rank, stream, text)),
        )
        self._capture: Capture | Passthrough = self._for_cells
        self._unread = bytearray()
        self._kills_before = limits.out_of_memory_kills()
        out, child_out, err, child_err, self._uplink, child_link = _open_channels()
        self._streams = {out: "stdout", err: "stderr"}
        self.descriptors = (out, err, self._uplink)
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)
        is_for_script = settings.seconds_for_handlers is not None
        arguments = (start, settings.keys, child_link, scratch, self._dump_file, is_for_script)
        environment = start.plan.environment
        ignored = () if is_for_script else hosts.WARNING_SIGNALS  # a warning must not cost a notebook its variables
        self.spec = ChildSpec(
            "nbdist._rank.engine", arguments, child_out, child_err, (child_link,), environment, ignored
        )

    def started(self, pid: int) -> None:
        self.pid = pid
        if self._seconds_for_handlers is not None:
            self.script = ScriptProcesses(pid, self._seconds_for_handlers, self._signal_log)
        for descriptor in (self.spec.stdout, self.spec.stderr, *self.spec.keep):
            os.close(descriptor)
        self._tell(hosts.Forked(self.rank, pid))

    def abandon(self) -> None:
        """Close the descriptors of a rank that could not be started."""
        for descriptor in (*self.descriptors, self.spec.stdout, self.spec.stderr, *self.spec.keep):
            os.close(descriptor)

    def read(self, descriptor: int) -> bool:
        """Handle what has arrived. False at the end of the file."""
        try:
            data = os.read(descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        if descriptor in self._streams:
            self._capture.feed(self._streams[descriptor], data, time.monotonic())
            return bool(data)
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._forward(bytes(line) + b"\n")
        return bool(data)

    @property
    def deadline(self) -> float | None:
        kill_at = self.script.kill_at if self.script else None
        stack_due = self._stack_request.due if self._stack_request else None
        return min(filter(None, (self._capture.deadline, stack_due, kill_at)), default=None)

    def tick(self, now: float) -> None:
        if self.script:
            self.script.tick(now)
        capture_due = self._capture.deadline
        if capture_due is not None and now >= capture_due:
            self._capture.flush()
        if self._stack_request and now >= self._stack_request.due:
            self._follow_request(self._stack_request, now)

    def _follow_request(self, request: stack_dumps.StackRequest, now: float) -> None:
        self._stack_request = None
        with contextlib.suppress(OSError):
            stack = request.poll(now)
            if stack is None:
                self._stack_request = request
            else:
                self._tell(hosts.StackDump(self.rank, stack, trail_files.read(self._scratch, self.rank)))

    def signal(self, number: int) -> None:
        """A script's children may get the signal too, as under torchrun. The pid cannot be reused until we reap it."""
        if self.script and (isinstance(self._capture, Passthrough) or self.script.stage is Stage.EXITED):
            self.script.pass_on(number)
        else:
            os.kill(self.pid, number)

    def dump_stack(self) -> None:
        if self._stack_request is None:
            self._stack_request = stack_dumps.StackRequest(self.pid, self._dump_file, time.monotonic())

    def usage(self, gpus: tuple[hosts.Gpu, ...], gpu_memory: dict[int, int]) -> hosts.RankUsage:
        process = psutil.Process(self.pid)
        memory = process.memory_full_info()
        holding = [gpu for gpu in gpus if self.pid in gpu.pids]
        gpu = next(iter(holding), None) or next((gpu for gpu in gpus if gpu.uuid == self._start.plan.gpu_uuid), None)
        seconds = sum(process.cpu_times()[:2])
        return hosts.RankUsage(seconds, getattr(memory, "pss", memory.rss), gpu, gpu_memory.get(self.pid))

    def reaped(self, status: int) -> None:
        if self.script:  # a child may be writing a checkpoint, so it gets a signal and time, as the rank would
            self.script.enter(Stage.EXITED)
            self.script.end(time.monotonic())
        else:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)  # its DataLoader workers
        self.read(self._uplink)
        self.drain()
        stack: tuple[Frame, ...] = ()
        with contextlib.suppress(OSError):
            stack = stack_dumps.split_dump(
                self._dump_file.read_text(errors="replace").partition("Fatal Python error")[2]
            )[1]
        killed = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL
        out_of_memory = killed and limits.out_of_memory_kills() > self._kills_before
        how = hosts.KILLED_BY_NBDIST if killed and self.script and self.script.was_killed else describe_exit(status)
        last_words = "\n".join(self._capture.last_words.strip("\n").splitlines()[-12:])
        exit_status = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._tell(hosts.Exited(self.rank, Death(how, last_words, out_of_memory, stack, exit_status)))

    def _forward(self, line: bytes) -> None:
        # The rank waits for our answer, so what is in its pipes now is exactly what it printed before this.
        self.drain()
        if line == hosts.CELL_BEGINS:
            if self.script:
                self.script.forget_signals()
            self._capture = self._for_cells
            self._capture.begin_cell()
            self._kills_before = limits.out_of_memory_kills()
        elif line in _STAGES:
            self._enter(_STAGES[line])
        elif line == hosts.TRAINING_BEGINS:
            self._on_training()
        else:
            self._send(line)
        with contextlib.suppress(OSError):
            os.write(self._uplink, b".")

    def _enter(self, stage: Stage) -> None:
        if stage is Stage.RUNNING:
            self._capture = Passthrough(self.rank, self._tell)
        if self.script and self.script.stage is not Stage.EXITED:  # a rank's last line may be read after its end
            self.script.enter(stage)

    def drain(self) -> None:
        for descriptor in self._streams:
            self.read(descriptor)  # one read takes all that a pipe can hold
        self._capture.flush()

    def _tell(self, event: hosts.RankEvent) -> None:
        self._send(wire.to_line(event))
