"""Magics that run code on the ranks."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from IPython.core.magic import cell_magic, line_magic, magics_class

from nbdist._client import Session
from nbdist._errors import OptionError
from nbdist._magics import debugging, environment_sync, observing
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed
from nbdist._protocol.requests import Code

_CELL_OPTIONS = (
    option("--show", metavar="RANKS", help="display the output of these ranks only; errors always show"),
    option("--timeout", type=float, metavar="SECONDS", help="stop the cell after this long; never by default"),
    option("--background", action="store_true", help="return at once; follow with %%dist_wait"),
    option(
        "--save-every",
        type=int,
        metavar="STEPS",
        help="repeat the last %%dist_save after every so many optimizer steps",
    ),
    *observing.OPTIONS,
)


@magics_class
class CellMagics(MagicGroup):
    @cell_magic
    @parsed(option("-r", "--ranks", nargs="+", help="such as 0,2-3; all by default"), *_CELL_OPTIONS)
    def distributed(self, arguments: Namespace, cell: str) -> None:
        """Run the cell on every rank. Starts a default pool if none is running.

        torch, dist, rank, world_size, local_rank, device and gpu_id are defined there.

        Example::

            %%distributed
            total = torch.tensor([rank], device=device)
            dist.all_reduce(total)
            total
        """
        self._run(arguments, cell)

    @cell_magic
    @parsed(option("ranks", nargs="+", help="such as 0, [0,1] or 0-2"), *_CELL_OPTIONS)
    def rank(self, arguments: Namespace, cell: str) -> None:
        """Run the cell on some ranks.

        Example::

            %%rank 0
            torch.save(model.module.state_dict(), "weights.pt")
        """
        self._run(arguments, cell)

    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run the cell in the notebook, also while plain cells go to the ranks."""
        self.shell.run_cell(cell)  # reached only from inside another magic: the Router takes this line off a cell

    @line_magic
    @parsed(
        option("-e", "--enable", action="store_true", help="plain cells run on the ranks"),
        option("-d", "--disable", action="store_true", help="plain cells run in the notebook"),
    )
    def dist_mode(self, arguments: Namespace) -> None:
        """Choose where plain cells run. Without an option, say where."""
        if arguments.enable and arguments.disable:
            raise OptionError("give -e or -d, not both")
        if arguments.enable:
            self.notebook.session_or_default()
        self.notebook.auto = arguments.enable or (self.notebook.auto and not arguments.disable)
        on_ranks = self.notebook.auto and self.notebook.session
        print(f"Plain cells run {'on the ranks; %%local opts out' if on_ranks else 'in the notebook'}.")

    @line_magic
    @parsed()
    def dist_wait(self, arguments: Namespace) -> None:
        """Wait for the background cell, and raise its error if it had one."""
        session = self.notebook.running_session()
        if session.wait() is None:
            activity = f" {session.activity()}" if session.name and session.is_alive else ""
            print(f"There is no background cell to wait for.{activity}")

    @line_magic
    @parsed()
    def dist_interrupt(self, arguments: Namespace) -> None:
        """Stop the background cell. The variables stay."""
        stopped = self.notebook.running_session().interrupt()
        print("The background cell was stopped." if stopped else "No cell is running.")

    @line_magic
    @parsed()
    def sync(self, arguments: Namespace) -> None:
        """Run a barrier on all ranks."""
        self.notebook.running_session().barrier()

    def _run(self, arguments: Namespace, cell: str) -> None:
        notebook = self.notebook
        observed = observing.fields(arguments, self.notebook.ignore)
        session = notebook.session_or_default()
        show = notebook.show if arguments.show is None else arguments.show
        timeout = notebook.timeout if arguments.timeout is None else arguments.timeout
        ranks = session.select(" ".join(arguments.ranks) if arguments.ranks else None)
        shown = None if show is None else session.select(show)
        if arguments.show is None and shown and set(shown).isdisjoint(ranks):
            shown = None  # a default of `0` is not meant to silence `%%rank 1`
        code = dataclasses.replace(self._code(cell, session), save_every=arguments.save_every, **observed)
        code = dataclasses.replace(code, debugging=debugging.cell_setup(self.shell))
        job = session.begin(code, ranks, timeout, arguments.background, lambda: notebook.listener(shown))
        if not arguments.background:
            observing.await_result(job, session, arguments)

    def _code(self, body: str, session: Session) -> Code:
        """Describe the cell, with the cell number and line numbers that the notebook shows."""
        above, found, _ = self.typed_cells()[-1].rpartition(body.rstrip() or body)
        first_line = above.count("\n") + 1 if found else 2
        return Code(body, self.cell_label(), first_line, self._autoreload_mode(), environment_sync.describe(session))

    def _autoreload_mode(self) -> str:
        """The ranks follow the notebook, or they would silently run stale code."""
        manager = self.shell.magics_manager
        reloader = getattr(manager and manager.registry.get("AutoreloadMagics"), "_reloader", None)
        if not (reloader and reloader.enabled and reloader.check_all):
            return ""
        return "3" if getattr(reloader, "autoload_obj", False) else "2"
