"""Magics that start and end the pool."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from IPython.core.magic import line_magic, magics_class

from nbdist._errors import OptionError
from nbdist._launch.options import COORDINATORS, Options, check_seconds
from nbdist._magics import environment_sync
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed
from nbdist._protocol.ranks import parse_numbers

_ALLOW_RERUN = option("--allow-rerun", action="store_true", help="let Run All replace a kept pool's variables")


@magics_class
class PoolMagics(MagicGroup):
    @line_magic
    @parsed(
        option("-n", "--num-processes", type=int, metavar="N", help="ranks to start: by default one per GPU, or two"),
        option("-g", "--gpu-ids", metavar="IDS", help="GPUs to use, such as 0,2, counted among the visible ones"),
        option("--backend", help="by default NCCL if each rank has a GPU, or else gloo; nccl tries it on shared GPUs"),
        option("--python", action="append", metavar="[HOST=]PATH", help="the ranks' interpreter; may be repeated"),
        option("--env", action="append", metavar="NAME=VALUE", help="set a variable on the ranks; may be repeated"),
        option("-t", "--timeout", type=float, metavar="SECONDS", help="stop each distributed cell after this long"),
        option("--start-timeout", type=float, metavar="SECONDS", help="how long the start may take"),
        option("--start-method", choices=("fork", "spawn"), help="by default fork, where that is safe"),
        option("--frozen-timeout", type=float, metavar="SECONDS", help="how long a cell waits for a stopped rank"),
        option("--idle-timeout", type=float, metavar="SECONDS", help="shut down after this long without a cell"),
        option("--keep", metavar="NAME", help="outlive the kernel; if that pool is running, attach to it"),
        option("--keep-timeout", type=float, metavar="SECONDS", help="end it after this long with no client or cell"),
        _ALLOW_RERUN,
        option("--no-guard", dest="guard", action="store_const", const=False, help="do not watch the operations"),
        option("--auto", action="store_true", help="send plain cells to the ranks, as %%dist_mode -e does"),
        option("--hosts", metavar="NAMES", help="such as gpu1:4,gpu2:4; without a count, one rank per GPU"),
        option("--hostfile", metavar="FILE", help="a host on each line: `name slots=4`, `name:4` or `name`"),
        option("--ssh-config", metavar="FILE", help="in place of ~/.ssh/config"),
        option("--slurm", nargs="?", const=True, metavar="OPTIONS", help='use this job, or ask for one: "-N 2 -t 60"'),
        option("--srun", metavar="OPTIONS", help='more options for each job step: "--container-image IMAGE"'),
        option("--coordinator", choices=COORDINATORS, help="with first-host, no host needs to call this machine"),
        option("--host-timeout", type=float, metavar="SECONDS", help="how long a cell waits for a cut-off host"),
        option("--orphan-timeout", type=float, metavar="SECONDS", help="how long a cut-off host keeps its ranks"),
        option("-a", "--master-addr", metavar="ADDRESS", help="the coordinator's address, as other hosts reach it"),
    )
    def dist_init(self, arguments: Namespace) -> None:
        """Start a pool of ranks. Run again with the same options, it keeps the pool.

        Example::

            %dist_init -n 4
            %dist_init -n 4 --keep train
            %dist_init --hosts gpu1:4,gpu2:4
        """
        notebook = self.notebook
        given = vars(arguments)
        auto = given.pop("auto")
        timeout = given.pop("timeout")
        allow_rerun = given.pop("allow_rerun")
        check_seconds("--timeout", timeout)
        options = notebook.options(**given_options(given))
        session = notebook.session
        if session and session.is_alive and session.options == options and not session.only_looks:
            session.options = options  # the time-outs may differ
            session.rerun_guard.start_over()
            print(f"Keeping the pool of {session.description}, and its variables. %dist_restart empties it.")
        else:
            if session and session.is_alive and session.options.salloc_arguments() and options.salloc_arguments():
                print("The running pool holds its Slurm job until the new one is up. %dist_shutdown frees it first.")
            self._switch_to(options)
        if allow_rerun:
            notebook.running_session().rerun_guard.disarm()
        if timeout is not None:
            notebook.timeout = timeout
            print(f"Distributed cells are stopped after {timeout:g} s. `%config NBDist.timeout = None` lifts that.")
        notebook.auto |= auto
        if notebook.auto:
            print("Plain cells now run on the ranks. Begin a cell with %%local to run it in the notebook.")

    @line_magic
    @parsed(
        option("name", nargs="?", help="a kept pool or a job; it may be left out if you have only one"), _ALLOW_RERUN
    )
    def dist_attach(self, arguments: Namespace) -> None:
        """Join a kept pool or a job of `nbdist run`, and show the output and reports that nobody has seen.

        Example::

            %dist_attach train
        """
        session = self.notebook.session
        if session and session.is_alive and session.name and arguments.name in (None, session.name):
            session.rerun_guard.start_over()
            print(f"Already attached to {session.name}: {session.description}. {session.activity()}")
        elif session and session.is_alive and not session.name:
            raise OptionError("attaching would end this notebook's pool and its variables: run %dist_shutdown first")
        else:
            self._switch_to(arguments.name)
        if arguments.allow_rerun:
            self.notebook.running_session().rerun_guard.disarm()

    @line_magic
    @parsed()
    def dist_detach(self, arguments: Namespace) -> None:
        """Leave a kept pool running, with any cell that it runs."""
        self.notebook.running_session().detach()
        self.notebook.close()

    @line_magic
    @parsed(option("ranks", nargs="*", help="such as 1 or 0,2-3; by default those of lost hosts, or else all"))
    def dist_restart(self, arguments: Namespace) -> None:
        """Replace ranks by empty ones. The others keep their variables.

        Example::

            %dist_restart 1
        """
        self.notebook.running_session().restart(" ".join(arguments.ranks) or None)

    @line_magic
    @parsed(option("-n", "--nuclear", action="store_true", help="accepted for nbdistributed; changes nothing"))
    def dist_reset(self, arguments: Namespace) -> None:
        """Replace all the ranks by empty ones."""
        if session := self.notebook.session:
            session.restart(range(session.world_size))
        else:
            print("No pool is running.")

    @line_magic
    @parsed()
    def dist_shutdown(self, arguments: Namespace) -> None:
        """End the pool, and every process of it."""
        session = self.notebook.session
        if session:
            session.shutdown()
        self.notebook.replace_session(None)
        self.notebook.page.show("The pool has been shut down." if session else "No pool is running.")

    def _switch_to(self, pool: Options | str | None) -> None:
        left = self.notebook.session
        earlier = left.options if left and left.is_alive and not left.only_looks else None
        session = self.notebook.start(pool)
        if session.was_attached and isinstance(pool, Options):
            environment_sync.impose_on(session)
        if earlier and earlier.keep:
            print(f"The pool {earlier.keep} goes on running: `nbdist stop {earlier.keep}` ends it.")
        elif earlier:
            print("The options have changed, so the earlier pool has ended, and its variables with it.")


def given_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The parsed options of %dist_init, as arguments for `Options`."""
    read = {**given, "gpu_ids": _gpu_ids(given["gpu_ids"]), "env": _environment(given["env"] or [])}
    return {name: value for name, value in read.items() if value is not None}


def _gpu_ids(text: str | None) -> list[int] | None:
    try:
        return None if text is None else parse_numbers(text)
    except ValueError as error:
        raise OptionError(f"-g: {error}") from None


def _environment(settings: list[str]) -> dict[str, str]:
    if bare := [setting for setting in settings if "=" not in setting]:
        raise OptionError(f"--env {bare[0]} has no value: write --env NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)
