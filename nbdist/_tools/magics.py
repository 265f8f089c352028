"""The command line's tools, as magics."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from IPython.core.magic import line_magic, magics_class

from nbdist._magics.notebook import MagicGroup, NBDist
from nbdist._magics.parsing import option, parsed

# The tools are imported on use, since few sessions need them.


@magics_class
class ToolMagics(MagicGroup):
    def __init__(self, notebook: NBDist) -> None:
        super().__init__(notebook)
        self._failed_cells: set[int] = set()
        self._auto_at_first = notebook.auto

    def install(self, undo: contextlib.ExitStack) -> None:
        """IPython's history holds the cells, but not whether they failed."""
        self.shell.events.register("post_run_cell", self._note_failure)
        undo.callback(self.shell.events.unregister, "post_run_cell", self._note_failure)

    @line_magic
    @parsed(option("--json", action="store_true", help="print the results as JSON"))
    def dist_doctor(self, arguments: Namespace) -> None:
        """Check this machine, and run an all_reduce on a pool of its own. A running pool is left alone."""
        from nbdist._tools import doctor

        doctor.show(doctor.examine(self.notebook.options(num_processes=2)), arguments.json)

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
            source = export.read_history(self._inputs()[:-1], self._failed_cells, self._auto_at_first)
        output = Path(arguments.output).expanduser() if arguments.output else None
        export.deliver(export.translate(source, arguments.skip), output, arguments.force)

    def _inputs(self) -> list[str]:
        history = self.shell.history_manager
        return list(history.input_hist_raw) if history else []

    def _note_failure(self, result: Any) -> None:
        if result is not None and not result.success and result.info.store_history:
            self._failed_cells.add(len(self._inputs()) - 1)
