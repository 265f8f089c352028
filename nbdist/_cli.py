"""The `nbdist` command. Each tool is imported on use, so that the doctor still runs in a broken environment."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._version import VERSION

_UNHEALTHY, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_READER_HAS_GONE = 141  # as for a program that SIGPIPE has ended


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[1:2] == ["wrap"] and words[0].startswith(("--local_rank=", "--local-rank=")):  # deepspeed puts it first
        words = ["wrap", words[0], *words[2:]]
    # These have parsers of their own, since the words after the script are the script's.
    has_own_parser = words[:1] in (["run"], ["wrap"])
    given = parser.parse_args(words[:1] if has_own_parser else words, argparse.Namespace(words=words[1:]))
    if given.command is None:
        parser.print_help()
        return _BAD_INPUT
    try:
        status = int(given.run(given) or 0)
        if sys.stdout:  # None if it was closed
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`: https://docs.python.org/3/library/signal.html#note-on-sigpipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_HAS_GONE
    except OptionError as error:
        print(f"nbdist {given.command}: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbdist", description="Tools around interactive multi-GPU PyTorch.")
    parser.add_argument("--version", action="version", version=f"nbdist {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int | None], help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        added.set_defaults(run=run)
        return added

    for name, run, help in (
        ("attach", _attach, "open IPython on a kept pool; leaving it leaves the pool running"),
        ("status", _status, "show a kept pool's ranks, what they are running, and where they are"),
    ):
        command(name, run, help).add_argument("name", nargs="?", help="it may be left out if you have only one")
    command("stop", _stop, "end a kept pool, with its variables and any cell that it runs").add_argument("name")

    command("run", _run, "run a script in place of torchrun; a hang or an error ends it at once, with its cause")
    command("wrap", _wrap, "the same for one rank that another launcher starts, such as srun, accelerate or deepspeed")

    demo = command("demo", _demo, "copy the course's notebooks into a folder, overwriting nothing")
    demo.add_argument("folder", nargs="?", type=Path, default=Path("nbdist-course"), help="default: %(default)s")

    doctor = command("doctor", _doctor, "check this machine and run an all_reduce; exit with 1 if a check fails")
    doctor.add_argument("-n", "--num-processes", type=int, default=2, metavar="N", help="ranks to try; default: 2")
    doctor.add_argument("--json", action="store_true", help="print the results as JSON")

    export = command("export", _export, "write a notebook's distributed cells as a script for torchrun")
    export.add_argument("notebook", type=Path)
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="the script; by default it is printed")
    export.add_argument("--skip", metavar="CELLS", help="leave these cells out, such as 3,7-9")
    export.add_argument("-f", "--force", action="store_true", help="replace FILE if it exists")

    ps = command("ps", _ps, "list your pools and jobs on this machine, and the names of those on others")
    ps.add_argument("--json", action="store_true", help="print the list as JSON")
    return parser


def _attach(given: argparse.Namespace) -> None:
    from nbdist._tools import kept

    kept.attach(given.name)


def _status(given: argparse.Namespace) -> None:
    from nbdist._tools import kept

    kept.status(given.name)


def _stop(given: argparse.Namespace) -> None:
    from nbdist._tools import kept

    kept.stop(given.name)


def _run(given: argparse.Namespace) -> int:
    from nbdist._tools import run

    return run.main(given.words)


def _wrap(given: argparse.Namespace) -> int:
    from nbdist._tools import run

    return run.wrap(given.words)


def _demo(given: argparse.Namespace) -> None:
    from nbdist._tools import demo

    demo.copy_course(given.folder)


def _doctor(given: argparse.Namespace) -> int:
    from nbdist._tools import doctor

    checks = doctor.examine(doctor.Options(given.num_processes))
    doctor.show(checks, given.json)
    return 0 if doctor.is_healthy(checks) else _UNHEALTHY


def _export(given: argparse.Namespace) -> None:
    from nbdist._tools import export

    export.deliver(export.translate(export.read_notebook(given.notebook), given.skip), given.output, given.force)


def _ps(given: argparse.Namespace) -> None:
    from nbdist._tools import ps

    ps.show(ps.own_pools(), given.json)
