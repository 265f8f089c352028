"""Magics that get training back after a fault."""

from __future__ import annotations

from argparse import Namespace

from IPython.core.magic import line_magic, magics_class

from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed


@magics_class
class RecoveryMagics(MagicGroup):
    @line_magic
    @parsed(option("names", nargs="*", metavar="NAME", help="models to make equal, though nothing says they must be"))
    def dist_recover(self, arguments: Namespace) -> None:
        """Make the ranks agree again, from a rank that is sound. A replaced rank gets its variables back.

        Example::

            %dist_recover
        """
        self.notebook.page.show(self.notebook.running_session().recover(*_names(arguments.names)))

    @line_magic
    @parsed(
        option("names", nargs="*", metavar="NAME", help="by default every model, optimizer, scheduler and scaler"),
        option("--to", metavar="DIR", help="a folder that outlives the pool, and that all hosts share"),
        option("--overwrite", action="store_true", help="remove the other saves there, also those of another run"),
    )
    def dist_save(self, arguments: Namespace) -> None:
        """Save variables, sharded too, and the random state, where they outlive any rank.

        Example::

            %dist_save model optimizer step
            %dist_save model optimizer --to checkpoints
        """
        session = self.notebook.running_session()
        self.notebook.page.show(session.save(*_names(arguments.names), to=arguments.to, overwrite=arguments.overwrite))

    @line_magic
    @parsed(
        option("names", nargs="*", metavar="NAME", help="by default all that was saved"),
        option(
            "--from", dest="source", metavar="DIR", help="a folder that %%dist_save --to has written, or one save in it"
        ),
        option("--missing-ok", action="store_true", help="go on if there is no save yet, as on the first day"),
    )
    def dist_restore(self, arguments: Namespace) -> None:
        """Load the last save into the variables of the same names. Models and optimizers must exist already.

        Example::

            %dist_restore --from checkpoints --missing-ok
        """
        session = self.notebook.running_session()
        self.notebook.page.show(
            session.restore(*_names(arguments.names), source=arguments.source, missing_ok=arguments.missing_ok)
        )


def _names(words: list[str]) -> list[str]:
    return " ".join(words).replace(",", " ").split()
