"""The command line's tools, as magics."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbdist._magics.notebook import MagicGroup


@magics_class
class ToolMagics(MagicGroup):
    pass
