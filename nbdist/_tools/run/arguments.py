"""The command line: torchrun's options, those of %dist_init, and a few of our own."""

from __future__ import annotations

import argparse
import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from nbdist._errors import OptionError
from nbdist._magics.parsing import join_foreign_values, split_command
from nbdist._magics.pool import PoolMagics

ENDING_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"

_WITHOUT_EFFECT = ("local-addr", "monitor-interval")
_FOR_WRAP = (
    *("--module", "--no-python", "--report", "--timeout", "--check", "--ignore", "--keep", "--no-guard", "--backend"),
    *("--profile", "--trace", "--kernels"),
    *("--signals-to-handle", "--shutdown-timeout", "--start-timeout", "--host-timeout", "--frozen-timeout"),
)
_REFUSED = {
    "logs_specs": "its plug-ins are torchrun's. Use --log-dir, --redirects and --tee",
    "event_log_handler": "there are no elastic events. --report FILE.json records how the job ended",
    "numa_binding": "ranks are not pinned. Use `numactl nbdist run …`, or os.sched_setaffinity in the script",
    "auto": "it chooses where a notebook's cells run. Leave it out",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. `{self.prog} --help` lists the options")

    def share_option(self, other: argparse.ArgumentParser, name: str) -> None:
        """Take one of another parser's options. argparse's `parents` would take all of them."""
        self._add_action(other._option_string_actions[name])


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser(os.environ)
    options, command = split_command(words, parser)
    given = parser.parse_args(join_foreign_values(options, parser))
    for name, reason in _REFUSED.items():
        if getattr(given, name) not in (None, False, "null"):
            raise OptionError(f"--{name.replace('_', '-')} has no meaning here: {reason}")
    if not command:
        raise OptionError("name a script, as in: nbdist run --nproc-per-node 4 train.py --lr 3e-4")
    given.script, *given.arguments = command
    return given


def parse_for_wrap(words: Sequence[str]) -> argparse.Namespace:
    """Read those options of `nbdist run` that are not the launcher's business, as its PET_ variables are."""
    of_run = _parser({})
    parser = _Parser(
        prog="nbdist wrap",
        usage="LAUNCHER nbdist wrap [OPTIONS] [-m] SCRIPT [ARGS]",
        description="Run one rank that another launcher starts. A hang or an error ends the job, with its cause.",
        epilog="Write `srun nbdist wrap …`, `torchrun -m nbdist wrap …`, `accelerate launch -m nbdist wrap …` "
        "or `deepspeed --module nbdist wrap …`.",
    )
    for name in _FOR_WRAP:
        parser.share_option(of_run, name)
    parser.add_argument("--port", help="where the ranks meet; by default one from 61000 up, chosen by the job's id")
    for_the_script = list(words[:1]) if words[:1] and words[0].startswith(("--local_rank=", "--local-rank=")) else []
    options, command = split_command(words[len(for_the_script) :], parser)
    given = parser.parse_args(options, of_run.parse_args([]))
    if not command:
        raise OptionError("name a script, as in: srun nbdist wrap train.py --lr 3e-4")
    given.script = command[0]
    given.arguments = [*for_the_script, *command[1:]]
    return given


def _parser(environment: Mapping[str, str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="nbdist run",
        usage="nbdist run [OPTIONS] [-m] SCRIPT [ARGS]",
        description="Run a script as torchrun does. A hang or an error ends the job at once, with its cause.",
        epilog=f"These are accepted and have no effect: --run-path, "
        f"{', '.join(f'--{name}' for name in _WITHOUT_EFFECT)}.",
        parents=[copy.deepcopy(vars(PoolMagics.dist_init)["parser"])],  # resolving a conflict changes the parent
        conflict_handler="resolve",
    )
    parser.add_argument("--auto", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--allow-rerun", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("-n", "--num-processes", type=int, metavar="N", help="ranks to start, on all hosts together")
    parser.add_argument("--keep", metavar="NAME", help="a job that fails stays under this name, for %%dist_attach")
    parser.add_argument("--report", metavar="FILE", help="write how the job ended, as .json or .html")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="stop the job after this long")
    parser.add_argument("--check", action="store_true", help="end at the first NaN or divergence, and name its origin")
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="leave out this warning")
    parser.add_argument(
        "--profile", action="store_true", help="say where the steps' time goes, and what would gain most"
    )
    parser.add_argument("--trace", metavar="FILE", help="write the profiled steps as a trace that Perfetto opens")
    parser.add_argument("--kernels", action="store_true", help="add torch.profiler's kernels of two steps to the trace")
    torchrun = parser.add_argument_group("as for torchrun, also with underscores and as PET_ variables")

    def add(name: str, *short: str, default: Any = None, help: str = argparse.SUPPRESS, **settings: Any) -> None:
        underscored = name.replace("-", "_")
        variable = f"PET_{underscored.upper()}"
        default = environment.get(variable, default)
        if settings.get("action") == "store_true":
            if not str(default or 0).isdecimal():
                raise OptionError(f"{variable} must be 0 or 1, not {default!r}")
            default = bool(int(default or 0))
        torchrun.add_argument(*short, f"--{name}", default=default, help=help, **settings)
        if underscored != name:
            torchrun.add_argument(f"--{underscored}", default=default, help=argparse.SUPPRESS, **settings)

    add("nproc-per-node", metavar="N", help="ranks on each host: a number, gpu, cpu or auto; default: 1")
    add("nnodes", metavar="N", help="how many nodes run this command; or as many as --hosts or --slurm give")
    add("node-rank", type=int, default=0, metavar="N", help="this node's number, with the static rendezvous")
    add("master-addr", "-a", metavar="ADDRESS", help="node 0's address; with --hosts or --slurm, the coordinator's")
    add("master-port", metavar="PORT", help="where the nodes meet; default: 29500")
    add("rdzv-backend", default="static", metavar="NAME", help="static, or c10d, which numbers the nodes itself")
    add("rdzv-endpoint", metavar="HOST:PORT", help="where the nodes meet; c10d's default port is 29400")
    add("rdzv-conf", metavar="SETTINGS", help="timeout (static) or join_timeout (c10d), 600 s by default; is_host")
    add("standalone", action="store_true", help="one node, which needs no rendezvous")
    add("no-python", action="store_true", help="SCRIPT is a command that is written in Python")
    add("module", "-m", action="store_true", help="SCRIPT names a module, as for python -m")
    add("max-restarts", type=int, default=0, metavar="N", help="start a job that fails again, so many times")
    add("role", default="default", help="the value of ROLE_NAME")
    add("rdzv-id", metavar="ID", help="the job's id, the same on every node")
    add("log-dir", metavar="DIR", help="where the logs of --redirects and --tee go")
    add("redirects", "-r", default="0", metavar="STREAMS", help="to logs: 1 stdout, 2 stderr, 3 both; or as 0:1,1:3")
    add("tee", "-t", default="0", metavar="STREAMS", help="to logs, and to the console with the rank's label")
    add("local-ranks-filter", default="", metavar="RANKS", help="show only these local ranks on the console")
    for stream in ("stdout", "stderr"):
        add(f"duplicate-{stream}-filters", default="", metavar="WORDS", help="copy the lines of --tee that hold one")
    add("signals-to-handle", default=ENDING_SIGNALS, metavar="NAMES", help="pass these on, and then end the job")
    add("shutdown-timeout", type=float, metavar="SECONDS", help="from the ranks' signal to SIGKILL; default: 30")
    add("virtual-local-rank", action="store_true", help="each rank sees only its own GPU, and LOCAL_RANK is 0")
    add("start-method", choices=("fork", "spawn", "forkserver"), help="by default fork, where that is safe")
    for name in (*_WITHOUT_EFFECT, "logs-specs", "event-log-handler", "numa-binding"):
        add(name)
    add("run-path", action="store_true")
    return parser
