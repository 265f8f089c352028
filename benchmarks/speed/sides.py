"""The sides of a comparison: two ranks under torchrun, under `nbdist run` or in a cell, on one host or on two."""

import contextlib
import json
import os
import select
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clusters.lab import ADDRESSES, WORKERS, Lab
from clusters.servers import start_sshd
from support.notebook import Notebook
from support.scripts import NBDIST, TORCHRUN

RANKS = 2
BASELINE = "torchrun"
SIDES = ("cell", "run", "control")
"""What can be compared with torchrun. `control` is torchrun again, so its ratio shows the noise."""

PATIENCE = 600
"""Seconds to wait for a rank. Inductor's first compilation can take minutes."""

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
TORCHTITAN = BUILD / "torchtitan"
IMPORT_PATH = [str(HERE.parent), str(TORCHTITAN)]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or it keeps a pool of processes for each rank
    "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),  # each round's hosts have new temporary folders
}
ENV_OPTIONS = [f"--env={name}={value}" for name, value in ENVIRONMENT.items()]
"""For nbdist, since ssh passes no environment on."""


class Side:
    """Two ranks that stay alive and take a turn when asked. They end when their connections close."""

    def __init__(self, name, stack):
        self.name = name
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="speed-")))
        self._stack = stack
        self._path = str(self.folder / "turns")
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(self._path)
        self._listener.listen()
        self._log = stack.enter_context(open(self.folder / "log", "a"))  # noqa: SIM115 (the stack closes it)
        self._processes = []
        self._notebook = None
        self._cell = None
        self._ranks = []

    def start_script(self, launcher, **env):
        script = self.folder / f"job{len(self._processes)}.py"
        script.write_text(self._program("from speed.workloads import ON_GLOO, WORKLOADS, join"))
        process = subprocess.Popen(
            [*launcher, script],
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT, **env},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)  # which ends the ranks too, under either launcher
        self._processes.append(process)

    def start_cell(self, notebook, *options):
        """All turns are in one cell, as a training is. The workloads' text is in it, where users have theirs."""
        self._notebook = self._stack.enter_context(notebook)
        notebook.run(f"%load_ext nbdist\n%dist_init {shlex.join([*options, *ENV_OPTIONS])}")
        self._cell = notebook.submit("%%distributed\n" + self._program((HERE / "workloads.py").read_text()))

    def _program(self, workloads):
        return (
            f"import sys\nsys.path += {IMPORT_PATH!r}\n{workloads}\n"
            f"from speed.turns import serve\nserve({self._path!r}, WORKLOADS | ON_GLOO, join())\n"
        )

    def accept_ranks(self):
        for _ in range(RANKS):
            self._await(self._listener)
            with self._listener.accept()[0] as connection:  # the file keeps it open
                self._ranks.append(self._stack.enter_context(connection.makefile("rwb", buffering=0)))

    def turn(self, workload, count):
        """Runs `count` steps. Returns the seconds of one, by each clock, as the mean of the ranks."""
        for rank in self._ranks:
            rank.write(f"{json.dumps([workload, count])}\n".encode())
        replies = []
        for rank in self._ranks:
            self._await(rank)
            line = rank.readline()
            if not line:
                self.finish()
                raise self._failure(f"lost a rank in {workload}")
            replies.append(json.loads(line))
        return {clock: statistics.mean(reply[clock] for reply in replies) for clock in replies[0]}

    def _await(self, source):
        deadline = time.monotonic() + PATIENCE
        while not select.select([source], [], [], 2)[0]:
            if self._has_ended():
                self.finish()
                raise self._failure("ended early")
            if time.monotonic() > deadline:
                raise self._failure(f"has not answered for {PATIENCE} s")

    def _has_ended(self):
        if self._notebook:
            return self._notebook.client.shell_channel.msg_ready()
        return any(process.poll() is not None for process in self._processes)

    def dismiss(self):
        for rank in self._ranks:
            rank.close()

    def finish(self):
        """Waits for the end, and raises unless it was clean: the times of a run that failed mean nothing."""
        self.dismiss()
        if self._notebook:
            self._notebook.finish(self._cell)
            self._notebook.run("%dist_shutdown")
            failed = self._cell.status != "ok"
        else:
            failed = any(process.wait(PATIENCE) for process in self._processes)
        if failed:
            raise self._failure("failed")

    def _failure(self, what):
        output = self._cell.text if self._cell else (self.folder / "log").read_text()
        return RuntimeError(f"The side `{self.name}` {what}. Its output:\n{output}")


class OneHost:
    """This machine's CPU, over loopback."""

    def __init__(self, stack):
        self.env = {"CUDA_VISIBLE_DEVICES": ""}

    def start(self, side):
        size = f"--nproc-per-node={RANKS}"
        if side.name == "cell":
            side.start_cell(Notebook(side.folder, {"IPYTHONDIR": str(side.folder), **self.env}), "-n", str(RANKS))
        elif side.name == "run":
            side.start_script([*NBDIST, size], **self.env)
        else:
            rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            interfaces = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            side.start_script([*TORCHRUN, size, *rendezvous], **interfaces, **self.env)


class Gpus(OneHost):
    """This machine's GPUs, or the emulator's."""

    def __init__(self, stack):
        import torch

        if torch.cuda.device_count() < RANKS:
            sys.exit("This part needs two GPUs. Without them, run `make bench-emulated`.")
        self.env = {}


class TwoHosts:
    """Network namespaces with a rank each. nbdist reaches them by ssh from a third, and torchrun is started on each."""

    def __init__(self, stack):
        self.lab = Lab(stack)
        self.ssh_config = str(start_sshd(self.lab))
        self._port = 29500

    def start(self, side):
        hosts = ["--hosts", ",".join(f"{name}:1" for name in WORKERS), "--ssh-config", self.ssh_config]
        if side.name == "cell":
            side.start_cell(self.lab.notebook(side.folder), *hosts)
        elif side.name == "run":
            launcher = self.lab.login.inside("env", "-C", side.folder, *NBDIST, *hosts, *ENV_OPTIONS)
            side.start_script(launcher, **self.lab.env)
        else:
            self._port += 1
            rendezvous = [f"--master-addr={ADDRESSES[WORKERS[0]]}", f"--master-port={self._port}"]
            for node, name in enumerate(WORKERS):
                torchrun = [*TORCHRUN, f"--nnodes={RANKS}", f"--node-rank={node}", *rendezvous]
                launcher = self.lab.hosts[name].inside("env", "-C", side.folder, *torchrun)
                side.start_script(launcher, GLOO_SOCKET_IFNAME="data0", **self.lab.env)

    @contextlib.contextmanager
    def delayed(self, seconds):
        """Delays each packet to or from the second host, in a process of our own, since not every kernel has netem."""
        lab = self.lab
        name = WORKERS[1]
        for host in lab.hosts.values():  # fewer packets for it to carry
            host.run("ip link set data0 mtu 65000")
        lab.switch.run(
            f"""
            for port in {" ".join(lab.hosts)}; do ip link set $port mtu 65000; done
            ip link add beyond type bridge; ip link set beyond up
            ip tuntap add mode tap name near; ip link set near mtu 65000 master hub up
            ip tuntap add mode tap name far; ip link set far mtu 65000 master beyond up
            """
        )
        command = lab.switch.inside(sys.executable, HERE / "delay_line.py", "near", "far", seconds)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
            line.stdout.readline()
            lab.switch.run(f"ip link set {name} master beyond")
            try:
                yield
            finally:
                lab.switch.run(f"ip link set {name} master hub")
                lab.switch.run("for link in near far beyond; do ip link delete $link; done")


@contextlib.contextmanager
def started(hosts_class, names):
    """Yields new hosts, and new sides on them by name."""
    with contextlib.ExitStack() as stack:
        hosts = hosts_class(stack)
        sides = {name: Side(name, stack) for name in names}
        for side in sides.values():
            hosts.start(side)
        for side in sides.values():
            side.accept_ranks()
        yield hosts, sides
        for side in sides.values():
            side.dismiss()
        for side in sides.values():
            side.finish()
