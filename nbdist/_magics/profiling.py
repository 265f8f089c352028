"""The magic that profiles a running cell or an attached job."""

from __future__ import annotations

from argparse import Namespace

from IPython.core.magic import line_magic, magics_class
from IPython.display import display

from nbdist._client.profiling import SECONDS_TO_WAIT
from nbdist._magics import observing
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed
from nbdist._views.board import report_bundle


@magics_class
class ProfilingMagics(MagicGroup):
    @line_magic
    @parsed(
        option("--steps", type=int, metavar="N", help="how many steps to measure; by default 20, and at least 3 s"),
        option("--timeout", type=float, default=SECONDS_TO_WAIT, metavar="SECONDS", help="wait no longer for them"),
        *observing.TRACE_OPTIONS,
    )
    def dist_profile(self, arguments: Namespace) -> None:
        """Say where the next steps of the running cell or job spend their time, and what would gain most.

        With no cell running, show the latest profile again.

        Example::

            %dist_profile
            %dist_profile --steps 100 --trace trace.json
        """
        session = self.notebook.running_session()
        report = session.profile(arguments.steps, arguments.trace, arguments.kernels, arguments.timeout)
        display(report_bundle(report), raw=True)
        if arguments.trace:
            print(f"Wrote {arguments.trace}. Open it in Perfetto.")
