"""Magics that move variables between the notebook and the ranks."""

from __future__ import annotations

import contextlib
import re
from argparse import Namespace

from IPython.core.magic import line_magic, magics_class

from nbdist._errors import OptionError
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed
from nbdist._transport import namespaces, values

_NAMES = option("names", nargs="*", metavar="NAME", help="variables")
_RANKS = option("-r", "--ranks", nargs="+", help="such as 0,2-3; all by default")
_PART_OF_RANKS = re.compile(r"[-\d\[\],]")


@magics_class
class VariableMagics(MagicGroup):
    @line_magic
    @parsed(
        _NAMES,
        _RANKS,
        option("--scatter", action="store_true", help="split each value along its first dimension"),
        option("--from-rank", type=int, metavar="RANK", help="copy from this rank, a model with its optimizers"),
    )
    def dist_push(self, arguments: Namespace) -> None:
        """Copy variables from the notebook, or from one rank, to the ranks.

        Example::

            %dist_push config Net
            %dist_push data --scatter
            %dist_push model --from-rank 0 -r 1
        """
        names, ranks = names_and_ranks(arguments)
        if arguments.from_rank is not None:
            if arguments.scatter:
                raise OptionError("--scatter splits a value of the notebook, so it cannot go with --from-rank")
            copied = self.notebook.running_session().push_from(arguments.from_rank, *names, ranks=ranks)
            print(f"Copied {', '.join(copied)} from rank {arguments.from_rank}.")
            return
        if undefined := [name for name in names if name not in self.shell.user_ns]:
            raise OptionError(
                f"`{undefined[0]}` is not defined in the notebook. To copy from a rank, add --from-rank 0"
            )
        variables = {name: self.shell.user_ns[name] for name in names}
        self.notebook.session_or_default().push(variables, ranks=ranks, scatter=arguments.scatter)

    @line_magic
    @parsed(_NAMES, _RANKS)
    def dist_pull(self, arguments: Namespace) -> None:
        """Copy variables to the notebook: a list by rank, or the value itself if -r names one rank.

        Example::

            %dist_pull losses -r 0
        """
        pulled = self.notebook.running_session().pull_many(*names_and_ranks(arguments))
        namespaces.assign(values.Arrival(pulled), self.shell.user_ns, contextlib.ExitStack())


def names_and_ranks(arguments: Namespace) -> tuple[list[str], str | None]:
    """In `-r 0 1 loss`, argparse gives the name to -r."""
    words = arguments.ranks or []
    count = next((index for index, word in enumerate(words) if index and not _PART_OF_RANKS.match(word)), len(words))
    names = " ".join([*arguments.names, *words[count:]]).replace(",", " ").split()
    if not names:
        raise OptionError("name the variables to copy")
    if odd := [name for name in names if not name.isidentifier()]:
        raise OptionError(f"{odd[0]!r} is not a variable's name: assign it to one first")
    return list(dict.fromkeys(names)), " ".join(words[:count]) if words else None
