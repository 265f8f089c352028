"""Magics that start and end the pool."""

from __future__ import annotations

from argparse import Namespace

from IPython.core.magic import line_magic, magics_class

from nbdist._errors import OptionError
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed
from nbdist._protocol.ranks import parse_numbers


@magics_class
class PoolMagics(MagicGroup):
    @line_magic
    @parsed(
        option("-n", "--num-processes", type=int, metavar="N", help="ranks to start: by default one per GPU, or two"),
        option("-g", "--gpu-ids", metavar="IDS", help="GPUs to use, such as 0,2, counted among the visible ones"),
        option("--backend", help="by default NCCL if each rank has a GPU, or else gloo; nccl tries it on shared GPUs"),
        option("--python", action="append", metavar="[HOST=]PATH", help="the ranks' interpreter; may be repeated"),
        option("--env", action="append", metavar="NAME=VALUE", help="set a variable on the ranks; may be repeated"),
        option("--start-timeout", type=float, metavar="SECONDS", help="how long the start may take"),
        option("--start-method", choices=("fork", "spawn"), help="by default fork, where that is safe"),
        option("--frozen-timeout", type=float, metavar="SECONDS", help="how long a cell waits for a stopped rank"),
        option("--idle-timeout", type=float, metavar="SECONDS", help="shut down after this long without a cell"),
        option("--no-guard", dest="guard", action="store_const", const=False, help="do not watch the operations"),
        option("--auto", action="store_true", help="send plain cells to the ranks, as %%dist_mode -e does"),
        option("--hosts", metavar="NAMES", help="such as gpu1:4,gpu2:4; without a count, one rank per GPU"),
        option("--hostfile", metavar="FILE", help="a host on each line: `name slots=4`, `name:4` or `name`"),
        option("--ssh-config", metavar="FILE", help="in place of ~/.ssh/config"),
        option("--slurm", nargs="?", const=True, metavar="OPTIONS", help='use this job, or ask for one: "-N 2 -t 60"'),
        option("--host-timeout", type=float, metavar="SECONDS", help="how long a cell waits for a cut-off host"),
        option("--orphan-timeout", type=float, metavar="SECONDS", help="how long a cut-off host keeps its ranks"),
        option("-a", "--master-addr", metavar="ADDRESS", help="this machine's address, as other hosts reach it"),
    )
    def dist_init(self, arguments: Namespace) -> None:
        """Start a pool of ranks. Run again with the same options, it keeps the pool.

        Example::

            %dist_init -n 4
            %dist_init --hosts gpu1:4,gpu2:4
        """
        notebook, given = self.notebook, vars(arguments)
        auto = given.pop("auto")
        given.update(gpu_ids=_gpu_ids(arguments.gpu_ids), env=_environment(arguments.env or []))
        options, session = notebook.options(**given), notebook.session
        if session and session.is_alive and session.options == options:
            session.options = options  # the time-outs may differ
            print(f"Keeping the pool of {session.description}, and its variables. %dist_restart empties it.")
        else:
            if session and session.is_alive and session.options.salloc_arguments() and options.salloc_arguments():
                print("The running pool holds its Slurm job until the new one is up. %dist_shutdown frees it first.")
            had_a_pool = bool(session and session.is_alive)
            notebook.start(options)
            if had_a_pool:
                print("The options have changed, so the earlier pool has ended, and its variables with it.")
        notebook.auto |= auto
        if notebook.auto:
            print("Plain cells now run on the ranks. Begin a cell with %%local to run it in the notebook.")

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
        was_running = self.notebook.session is not None
        self.notebook.replace_session(None)
        print("The pool has been shut down." if was_running else "No pool is running.")


def _gpu_ids(text: str | None) -> list[int] | None:
    try:
        return None if text is None else parse_numbers(text)
    except ValueError as error:
        raise OptionError(f"-g: {error}") from None


def _environment(settings: list[str]) -> dict[str, str]:
    if bare := [setting for setting in settings if "=" not in setting]:
        raise OptionError(f"--env {bare[0]} has no value: write --env NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)
