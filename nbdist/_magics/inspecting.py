"""Magics that look into the ranks."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from IPython.core.magic import line_magic, magics_class, no_var_expand

from nbdist import _views
from nbdist._client.profiling import write_trace
from nbdist._errors import OptionError
from nbdist._magics.expressions import split_off_ranks, with_commas
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import documented, option, parsed, plain_errors


@magics_class
class InspectingMagics(MagicGroup):
    @line_magic
    @parsed()
    def dist_status(self, arguments: Namespace) -> None:
        """Show each rank's host, process, device, state, load and memory."""
        self.notebook.page.catch_up()
        if session := self.notebook.session:
            self.notebook.page.show(_views.status_view(session.status(), session.description))
            if session.options.keep:
                print(f"It is kept as {session.options.keep}. {session.activity()}")
            elif session.only_looks:
                print(f"It is {session.name}. {session.activity()}")
            elif session.is_alive:
                print(session.activity())
        else:
            print("No pool is running. Start one with %dist_init.")

    @line_magic
    @parsed()
    def dist_stacks(self, arguments: Namespace) -> None:
        """Show where every rank is, as one tree. Works during a background cell."""
        self.notebook.page.show(_views.stacks_view(self.notebook.running_session().stacks()))

    @line_magic
    @parsed(
        option("-r", "--ranks", nargs="+", help="such as 0,2-3; all by default"),
        option("--tail", type=int, metavar="LINES", help="only so many of each rank's last lines"),
    )
    def dist_log(self, arguments: Namespace) -> None:
        """Show the ranks' recent output and reports, also those of other clients' cells.

        Example::

            %dist_log -r 0 --tail 20
        """
        if not self.notebook.running_session().log(" ".join(arguments.ranks or ()) or None, arguments.tail):
            print("The log holds no output and no report.")

    @line_magic
    @parsed(option("--save", metavar="FILE", help="also write a trace that Perfetto opens"))
    def dist_timeline(self, arguments: Namespace) -> None:
        """Show when each rank loaded, computed and waited, in the last cell that communicated.

        Example::

            %dist_timeline --save trace.json
        """
        timelines = self.notebook.running_session().timeline()
        if arguments.save:
            write_trace(_views.of_latest_cell(timelines), Path(arguments.save).expanduser())
            print(f"Wrote {arguments.save}. Open it in Perfetto.")
        self.notebook.page.show(_views.timeline_view(timelines))

    @line_magic
    @parsed(option("rank", nargs="?", type=int, help="by default, the rank that the last report blamed"))
    def dist_debug(self, arguments: Namespace) -> None:
        """Open the debugger on a rank, where it last failed or waited.

        Example::

            %dist_debug 1
        """
        session = self.notebook.running_session()
        if arguments.rank is None and session.last_report is None:
            print("No distributed cell has failed. To look among a rank's variables, name it: %dist_debug 0")
            self.notebook.page.show(_views.status_view(session.status(), session.description))
        else:
            session.debug(arguments.rank)

    @no_var_expand
    @line_magic
    @plain_errors
    @documented(option("values", nargs="+", metavar="EXPR", help="one or more, with commas or spaces between them"))
    def dist_diff(self, line: str) -> None:
        """Compare a tensor, module or optimizer across the ranks, and find NaN and inf.

        Example::

            %dist_diff model optimizer
            %dist_diff {name: p.grad for name, p in model.named_parameters()}
        """
        if not line.strip():
            raise OptionError("say what to compare, as in %dist_diff model")
        if split_off_ranks(line)[1] is not None:
            raise OptionError("%dist_diff compares all ranks, so leave -r out")
        self.notebook.page.show(_views.comparison_view(self.notebook.running_session().diff(with_commas(line.strip()))))
