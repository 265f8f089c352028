"""The magic that shows what each rank holds."""

from __future__ import annotations

from IPython.core.magic import line_magic, magics_class, no_var_expand

from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import documented, option, plain_errors
from nbdist._protocol.sharding import Sharding
from nbdist._views.memory import inventory_view
from nbdist._views.sharding import sharding_view


@magics_class
class ShowingMagics(MagicGroup):
    @no_var_expand
    @line_magic
    @plain_errors
    @documented(option("value", nargs="?", metavar="EXPR", help="a tensor, model or optimizer"))
    def dist_show(self, line: str) -> None:
        """Show which rank holds which slice of a tensor, model or optimizer. Works during a background cell.

        Without a name, show each rank's variables and where its memory goes.

        Example::

            %dist_show trainer.model
            %dist_show
        """
        name = None if line.lstrip()[:1] in ("", "#") else line
        shown = self.notebook.running_session().show(name)
        self.notebook.page.show(sharding_view(shown) if isinstance(shown, Sharding) else inventory_view(shown))
