"""Turns the command line into what is to be started, or says why it cannot be."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import uuid
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from nbdist._client import places
from nbdist._client.expressions import ignored
from nbdist._client.profiling import check_trace_file
from nbdist._client.scripts import describe_script
from nbdist._errors import OptionError
from nbdist._launch.nodes.rendezvous import Rendezvous
from nbdist._launch.options import Options, ScriptLayout, check_seconds
from nbdist._launch.placement import visible_devices
from nbdist._machine.survey import survey_host
from nbdist._magics.pool import given_options
from nbdist._protocol.scripts import Script
from nbdist._tools.run.logs import LogSettings, read_log_settings
from nbdist._tools.run.programs import find_program
from nbdist._tools.run.rendezvous import count_nodes, read_rendezvous
from nbdist._tools.run.reporting import check_report_file
from nbdist._tools.run.tasks import Task


@dataclass(frozen=True)
class Launch:
    options: Options
    script: Script
    environment: dict[str, str]
    logs: LogSettings
    report_file: Path | None
    trace_file: Path | None
    timeout: float | None
    max_restarts: int
    ending_signals: frozenset[signal.Signals]
    rendezvous: Rendezvous | None = None
    """Set if this is one of a job's several commands."""
    task: Task | None = None
    """Set under `nbdist wrap`."""


def read_launch(given: Namespace) -> Launch:
    if given.no_python:
        _use_program(given)
    options = _options(given)
    rendezvous = _read_nodes(given, options)
    if not rendezvous:  # among several commands, the leader may have claimed the name already
        require_free_name(options.keep)
    if given.max_restarts < 0:
        raise OptionError(f"--max-restarts cannot be {given.max_restarts}: give 0 or more")
    check_seconds("--timeout", given.timeout)
    run_id = given.rdzv_id if given.rdzv_id and not given.standalone else str(uuid.uuid4())
    if rendezvous:
        run_id = rendezvous.job
    environment = {
        "ROLE_NAME": given.role,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(given.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": given.signals_to_handle,
    }
    script = describe_script(given.script, given.arguments, given.module, options)
    trace_file = check_trace_file(given.trace, given.kernels)
    script = dataclasses.replace(script, profile=given.profile or trace_file is not None, kernels=given.kernels)
    return Launch(
        options,
        dataclasses.replace(script, check=given.check, ignore=ignored(given.ignore)),
        environment,
        read_log_settings(given, run_id),
        check_report_file(given.report),
        trace_file,
        given.timeout,
        given.max_restarts,
        frozenset(map(_signal, filter(None, given.signals_to_handle.split(",")))),
        rendezvous,
    )


def read_wrapped_launch(given: Namespace, task: Task) -> Launch:
    name = given.keep
    if task.rendezvous:  # as above
        given.keep = None
    launch = read_launch(given)
    options = dataclasses.replace(launch.options, keep=name)
    return dataclasses.replace(launch, options=options, environment={}, rendezvous=task.rendezvous, task=task)


def _use_program(given: Namespace) -> None:
    """Put the script behind a command in its place, with the interpreter that it names."""
    if given.module:
        raise OptionError("give only one of --no-python and -m")
    program = find_program(given.script)
    given.script = program.path
    if program.python and not given.python:
        given.python = [program.python]


def _options(given: Namespace) -> Options:
    names = {field.name for field in dataclasses.fields(Options) if field.init}
    chosen = given_options({name: value for name, value in vars(given).items() if name in names})
    has_hosts = any(chosen.get(name) for name in ("hosts", "hostfile", "slurm"))
    if not has_hosts:
        chosen.pop("master_addr", None)
    if chosen.get("start_method") == "forkserver":
        chosen["start_method"] = "fork"  # our ranks are forked from a server anyway
    if python := os.environ.get("PYTHON_EXEC"):
        chosen.setdefault("python", python)
    if given.nproc_per_node is None:
        per_host = None if has_hosts or "num_processes" in chosen or "gpu_ids" in chosen else 1
    elif "num_processes" in chosen:
        raise OptionError("-n counts all ranks, and --nproc-per-node (or PET_NPROC_PER_NODE) those of a host: give one")
    else:
        per_host = _per_host(given.nproc_per_node, has_hosts, chosen["env"])
    layout = ScriptLayout(per_host, given.virtual_local_rank, _shutdown_timeout(given.shutdown_timeout))
    return Options(**chosen, script_layout=layout)


def _per_host(text: str, has_hosts: bool, environment: dict[str, str]) -> int | None:
    """None stands for a rank on each GPU."""
    if text.isdecimal():
        return int(text)
    if text not in ("auto", "gpu", "cpu"):
        raise OptionError(f"--nproc-per-node takes a number, gpu, cpu or auto, not {text!r}")
    if has_hosts:
        if text == "cpu":
            raise OptionError("with several hosts, give --nproc-per-node a number, or count as in --hosts a:8,b:16")
        return None
    facts = survey_host()
    gpus = len(visible_devices(facts, {**facts.environment, **environment}))
    if text == "gpu" and not gpus:
        raise OptionError("--nproc-per-node gpu found no GPU that torch can use. Give a number")
    return gpus if gpus and text != "cpu" else facts.cpus


def _read_nodes(given: Namespace, options: Options) -> Rendezvous | None:
    """Return where this command meets the others, or None if it starts the whole job."""
    if options.hosts or options.hostfile or options.slurm:
        _check_listed_hosts(given, options)
        return None
    rendezvous = read_rendezvous(given)
    if rendezvous and (options.num_processes or options.gpu_ids):
        raise OptionError("with --nnodes, give --nproc-per-node and CUDA_VISIBLE_DEVICES in place of -n and -g")
    return rendezvous


def _check_listed_hosts(given: Namespace, options: Options) -> None:
    if given.node_rank:
        raise OptionError("with --hosts or --slurm one command starts every node. Leave out either that or --node-rank")
    size = count_nodes(given.nnodes)
    if size is None:
        return
    if options.salloc_arguments():
        raise OptionError(f'--nnodes has no meaning beside salloc\'s options. Write --slurm "-N {size} …"')
    hosts = len(options.host_list) or int(os.environ.get("SLURM_JOB_NUM_NODES", size))
    if hosts != size:
        raise OptionError(f"--nnodes is {size}, but the job has {hosts}. Leave --nnodes out")


def require_free_name(name: str | None) -> None:
    """A session would attach to that pool, and the script would replace the variables that were kept."""
    with contextlib.suppress(places.PoolHasEnded):
        if name and places.find(name):
            raise OptionError(f"a pool is kept as {name} already. End it with `nbdist stop {name}`, or change --keep")


def _shutdown_timeout(given: float | None) -> float:
    text = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") if given is None else str(given)
    if text is not None and not re.fullmatch(r"\d+(\.\d*)?", text):
        raise OptionError(f"--shutdown-timeout (or TORCH_ELASTIC_SHUTDOWN_TIMEOUT) takes seconds, not {text!r}")
    return ScriptLayout.seconds_for_handlers if text is None else float(text)


def _signal(name: str) -> signal.Signals:
    number = signal.Signals.__members__.get(name.strip())
    if number in (None, signal.SIGKILL, signal.SIGSTOP):
        raise OptionError(f"--signals-to-handle cannot handle {name!r}: give names such as SIGTERM,SIGUSR1")
    assert number is not None
    return number
