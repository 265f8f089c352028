"""Holds a Slurm allocation, and reaches each of its nodes through a job step of its own.

One step per node lets a node fail, and be started again, without the others.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable

from nbdist._errors import OptionError
from nbdist._launch.launchers import SECONDS_TO_HANG_UP, HostLauncher, present, remote_command
from nbdist._launch.options import Options
from nbdist._launch.tether import tethered
from nbdist._protocol.launcher import Loss, Node
from nbdist._transport.seal import Seal

_SECONDS_TO_ANSWER = 20.0
_SECONDS_TO_GIVE_BACK = 1.0
_HOLD = 'echo "nbdist holds job $SLURM_JOB_ID $SLURM_NETWORK" >&2; exec cat'
_SITE_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_NETWORK", "SRUN_CONTAINER")
_ENDINGS = (
    (r"DUE TO TIME LIMIT|exceeded its time limit|JobState=TIMEOUT|Reason=TimeLimit", "reached its time limit"),
    (r"DUE TO PREEMPTION|JobState=PREEMPTED", "was preempted"),
    (r"JobState=NODE_FAIL", "lost a node"),
    (r"JobState=(CANCELLED|COMPLETING)", "was cancelled"),
    (r"JobState=(?!RUNNING|SUSPENDED|CONFIGURING|RESIZING)", "has ended"),
)


class SlurmError(Exception):
    pass


class Allocation:
    """The job that the notebook runs in, or one that salloc holds for as long as our pipe to it is open."""

    def __init__(self, arguments: list[str], on_change: Callable[[], None]) -> None:
        needed = ("srun", "scontrol", *(("salloc", "squeue") if arguments else ()))
        if missing := [tool for tool in needed if shutil.which(tool) is None]:
            raise OptionError(f"--slurm needs {missing[0]}, which is not on the PATH: use a login node, or --hosts")
        self.job = "" if arguments else os.environ.get("SLURM_JOB_ID", "")
        if not (arguments or self.job):
            raise OptionError('this notebook runs in no Slurm allocation: ask for one, as in --slurm "-N 2 -t 60"')
        self.granted = not arguments
        self.ending = ""
        """How the job ended, once that is known."""
        self.network = ""
        """The `--network` of our salloc, which it would pass on to steps that it started itself."""
        self._on_change = on_change
        self._lines: collections.deque[str] = collections.deque(maxlen=15)
        self._asking = threading.Lock()
        self._salloc: subprocess.Popen[bytes] | None = None
        if arguments:
            self._request(arguments)

    @property
    def refused(self) -> bool:
        return self._salloc is not None and not self.granted and self._salloc.returncode is not None

    @property
    def last_output(self) -> str:
        return "\n".join(self._lines)

    def queue_state(self) -> str:
        """Such as `pending (Resources), expected to start at 14:05`. Empty if Slurm does not say."""
        with contextlib.suppress(SlurmError, ValueError):
            state, reason, start = _ask("squeue", "-h", "-j", self.job, "-o", "%T|%r|%S").strip().split("|")
            why = f" ({reason})" if reason != "None" else ""
            return state.lower() + why + (f", expected to start at {start}" if start[:1].isdigit() else "")
        return ""

    def nodes(self) -> list[Node]:
        description = self._describe("--details")
        if ending := _ending(description):
            raise SlurmError(f"job {self.job} {ending}")
        return [
            Node(name, gpus)
            for names, gpus in node_groups(description)
            for name in _ask("scontrol", "show", "hostnames", names).split()
        ]

    def find_ending(self, step_output: str) -> str:
        """Find out, after a step has ended, whether and how the job has. Empty if the job goes on."""
        with self._asking:
            self.ending = self.ending or _ending(f"{step_output}\n{self.last_output}")
            if not self.ending:
                with contextlib.suppress(SlurmError):
                    self.ending = _ending(self._describe(timeout=5.0))
            return self.ending

    def release(self) -> None:
        if self._salloc is not None:
            present(self._salloc.stdin).close()
            self._reader.join(_SECONDS_TO_ANSWER)

    def _describe(self, *flags: str, timeout: float = _SECONDS_TO_ANSWER) -> str:
        """scontrol also shows the other components of a heterogeneous job, and the other tasks of an array."""
        records = re.split(r"(?m)^(?=JobId=)", _ask("scontrol", *flags, "show", "job", self.job, timeout=timeout))
        return "".join(record for record in records if record.startswith(f"JobId={self.job} "))

    def _request(self, arguments: list[str]) -> None:
        # --no-kill: when one node fails, the ranks on the others keep their variables.
        command = ["salloc", "--job-name=nbdist", "--no-kill", *arguments, "--", "sh", "-c", _HOLD]
        self._salloc = subprocess.Popen(
            tethered(command, _SECONDS_TO_GIVE_BACK),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=outside_any_job(),
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._follow, args=(self._salloc,), name="nbdist-salloc", daemon=True)
        self._reader.start()

    def _follow(self, salloc: subprocess.Popen[bytes]) -> None:
        with present(salloc.stderr) as lines:
            for line in (raw.decode(errors="replace").strip() for raw in lines):
                self._lines.append(line[:500])
                if found := re.search(r"(Pending job allocation|nbdist holds job) (\d+) ?(\S*)", line):
                    self.network = found[3]
                    self.job, self.granted = found[2], found[1].startswith("nbdist")
                    self._on_change()
        salloc.wait()
        self._on_change()


class SlurmLauncher(HostLauncher):
    is_remote = True

    def __init__(self, node: Node, allocation: Allocation, options: Options) -> None:
        super().__init__(node.name, Seal(server=False))
        self._node = node
        self._allocation = allocation
        self._options = options
        self._stopped_by_us = False

    def find_args(self) -> list[str]:
        node = self._node
        options = self._options
        step = ["srun", *options.srun_arguments()]  # where an option is given twice, the later one counts
        step += [f"--jobid={self._allocation.job}", f"--nodelist={node.name}", "--nodes=1", "--ntasks=1"]
        # All that the job has on the node, also where the notebook's own step already holds it.
        step += ["--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
        step += [f"--gpus={node.gpus}"] if node.gpus else []  # --gres is refused in a job that asked with --gpus
        command = remote_command(node.name, options, sealed=True)
        # When srun ends, Slurm kills the step, so srun must outlast a script's signal handlers.
        return tethered([*step, "--job-name=nbdist", *command], SECONDS_TO_HANG_UP + options.seconds_for_handlers)

    def get_env(self) -> dict[str, str]:
        network = self._allocation.network
        return {**outside_any_job(), **({"SLURM_NETWORK": network} if network else {})}

    def stop(self) -> None:
        self._stopped_by_us |= self.running and self._process.returncode is None
        super().stop()

    def describe_end(self, status: int) -> Loss:
        allocation = self._allocation
        output = self.last_output
        if self._stopped_by_us:
            return super().describe_end(status)
        if ending := allocation.find_ending(output):
            advice = "Ask for more time with -t, and save checkpoints as you go." if "time" in ending else ""
            return Loss(f"Slurm job {allocation.job} {ending}", advice)
        if "Unable to create step" in output:
            return Loss(f"Slurm refused a job step on {self.name}", "See what the job holds: scontrol show job", output)
        return super().describe_end(status)


def node_groups(description: str) -> list[tuple[str, int]]:
    """Slurm's host lists with the GPUs on each of their nodes, from `scontrol --details show job`."""
    groups = []
    for names, rest in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(.*)$", description, re.MULTILINE):
        counts = re.findall(r"[=,]gpu(?::[^:,(\s]+)??(?::|\(CNT:)(\d+)(?![^(),\s])", rest)
        groups.append((names, sum(map(int, counts))))
    return groups


def outside_any_job() -> dict[str, str]:
    """srun and salloc would take the enclosing job's task counts, CPU masks and GPUs for our request."""
    return {name: value for name, value in os.environ.items() if name in _SITE_SETTINGS or not _is_of_job(name)}


def _is_of_job(name: str) -> bool:
    return name.startswith(("SLURM_", "SRUN_")) or (name == "CUDA_VISIBLE_DEVICES" and "SLURM_JOB_ID" in os.environ)


def _ending(text: str) -> str:
    return next((ending for sign, ending in _ENDINGS if re.search(sign, text)), "")


def _ask(*command: str, timeout: float = _SECONDS_TO_ANSWER) -> str:
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} did not answer ({error})") from None
    if answer.returncode:
        raise SlurmError(answer.stderr.decode(errors="replace").strip() or f"{command[0]} failed")
    return answer.stdout.decode(errors="replace")
