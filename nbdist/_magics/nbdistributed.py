"""nbdistributed's magics that have no work to do here. They say what replaces them, and let Run All go on."""

from __future__ import annotations

from IPython.core.magic import line_magic, magics_class

from nbdist._magics.notebook import MagicGroup


@magics_class
class NbdistributedMagics(MagicGroup):
    @line_magic
    def dist_sync_ide(self, line: str) -> None:
        """Not needed: completion asks a rank."""
        print("Not needed: Tab and `?` use a rank's variables. %dist_pull copies one to the notebook.")

    @line_magic
    def timeline_save(self, line: str) -> None:
        """Replaced by %dist_timeline --save FILE."""
        print("Nothing was saved. Use %dist_timeline --save FILE.")

    @line_magic
    def timeline_debug(self, line: str) -> None:
        """Replaced by %dist_timeline."""
        print("Use %dist_timeline to see the last cell that communicated.")

    @line_magic
    def timeline_clear(self, line: str) -> None:
        """Not needed: the timeline is of one cell."""
        print("Not needed: %dist_timeline starts afresh with each cell.")
