"""The command line's tools, as magics."""

from __future__ import annotations

import contextlib
import traceback
from argparse import Namespace
from pathlib import Path
from types import FrameType
from typing import Any

from IPython.core.magic import line_magic, magics_class

from nbdist._client.job import JobHandle
from nbdist._magics.notebook import MagicGroup, NBDist
from nbdist._magics.parsing import option, parsed

# The tools are imported on use, since few sessions need them.


@magics_class
class ToolMagics(MagicGroup):
    def __init__(self, notebook: NBDist) -> None:
        super().__init__(notebook)
        self._failed_cells: dict[int, tuple[int, ...]] = {}
        self._background_cells: dict[JobHandle[Any], int] = {}
        self._auto_at_first = notebook.auto

    def install(self, undo: contextlib.ExitStack) -> None:
        """IPython's history holds the cells, but not whether they failed."""
        self.shell.events.register("post_run_cell", self._note_outcome)
        undo.callback(self.shell.events.unregister, "post_run_cell", self._note_outcome)

    @line_magic
    @parsed(option("--json", action="store_true", help="print the results as JSON"))
    def dist_doctor(self, arguments: Namespace) -> None:
        """Check this machine, and run an all_reduce on a pool of its own. A running pool is left alone."""
        from nbdist._tools import doctor

        has_hosts = self.notebook.hosts or self.notebook.hostfile  # they may bring counts of their own
        doctor.show(doctor.examine(self.notebook.options(num_processes=None if has_hosts else 2)), arguments.json)

    @line_magic
    @parsed(
        option("notebook", nargs="?", help="a saved notebook; by default, the cells that this kernel has run"),
        option("-o", "--output", metavar="FILE", help="the script to write; by default it is printed"),
        option("--skip", metavar="CELLS", help="leave these cells out, such as 3,7-9"),
        option("-f", "--force", action="store_true", help="replace FILE if it exists"),
    )
    def dist_export(self, arguments: Namespace) -> None:
        """Write the distributed cells as a script for torchrun.

        Example::

            %dist_export -o train.py
        """
        from nbdist._tools import export

        if arguments.notebook:
            source = export.read_notebook(Path(arguments.notebook).expanduser())
        else:
            failed = {number: () for job, number in self._background_cells.items() if job.error}
            running = [number for job, number in self._background_cells.items() if not job.done]
            source = export.read_history(self._inputs()[:-1], self._failed_cells | failed, running, self._auto_at_first)
        output = Path(arguments.output).expanduser() if arguments.output else None
        export.deliver(export.translate(source, arguments.skip), output, arguments.force)

    def _inputs(self) -> list[str]:
        history = self.shell.history_manager
        return list(history.input_hist_raw) if history else []

    def _note_outcome(self, result: Any) -> None:
        if result is None or not result.info.store_history:
            return
        number = len(self._inputs()) - 1
        session = self.notebook.session
        if not result.success:
            frames = traceback.walk_tb(result.error_in_exec.__traceback__) if result.error_in_exec else ()
            lines = (line for frame, line in frames if frame.f_globals is self.shell.user_ns and _is_cell(frame))
            self._failed_cells[number] = tuple(lines)
        if session:
            for job in session.background_cells:
                self._background_cells.setdefault(job, number)


def _is_cell(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith(("<module>", "<cell line"))  # the latter in IPython 7
