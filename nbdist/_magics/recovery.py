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
        print(self.notebook.running_session().recover(*_names(arguments.names)))

    @line_magic
    @parsed(
        option("names", nargs="*", metavar="NAME", help="by default every model, optimizer, scheduler and scaler"),
        option("--to", metavar="DIR", help="a folder that outlives the pool, and that all hosts share"),
    )
    def dist_save(self, arguments: Namespace) -> None:
        """Save variables, sharded too, and the random state, where they outlive any rank.

        Example::

            %dist_save model optimizer step
            %dist_save model optimizer --to checkpoints
        """
        print(self.notebook.running_session().save(*_names(arguments.names), to=arguments.to))

    @line_magic
    @parsed(
        option("names", nargs="*", metavar="NAME", help="by default all that was saved"),
        option("--from", dest="source", metavar="DIR", help="a folder that %%dist_save --to has written"),
    )
    def dist_restore(self, arguments: Namespace) -> None:
        """Load the last save into the variables of the same names. Models and optimizers must exist already.

        Example::

            %dist_restore --from checkpoints
        """
        print(self.notebook.running_session().restore(*_names(arguments.names), source=arguments.source))


def _names(words: list[str]) -> list[str]:
    return " ".join(words).replace(",", " ").split()
