"""Magics that move variables between the notebook and the ranks."""

from __future__ import annotations

import contextlib
import re
from argparse import Namespace

from IPython.core.magic import line_magic, magics_class, no_var_expand

from nbdist._errors import OptionError
from nbdist._magics.expressions import assignments, has_assignment, split_off_ranks
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import documented, option, parsed, plain_errors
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

    @no_var_expand
    @line_magic
    @plain_errors
    @documented(option("names", nargs="+", metavar="NAME[=EXPR]", help="a variable, or a name for a value"), _RANKS)
    def dist_pull(self, line: str) -> None:
        """Copy values to the notebook: a list by rank, or the value itself if -r names one rank.

        During a cell, all values are from the same step.

        Example::

            %dist_pull losses -r 0
            %dist_pull tail=losses[-10:] weight=model.module.weight
        """
        wanted, ranks = read_pull(line if has_assignment(line) else self.shell.var_expand(line, depth=4))
        found = self.notebook.running_session().pull_many(list(wanted.values()), ranks)
        pulled = {name: found[expression] for name, expression in wanted.items()}
        namespaces.assign(values.Arrival(pulled), self.shell.user_ns, contextlib.ExitStack())


def read_pull(line: str) -> tuple[dict[str, str], str | None]:
    """The expression for each name, and the ranks."""
    if has_assignment(line):
        text, ranks = split_off_ranks(line)
        return assignments(text), ranks
    names, ranks = dist_pull(None, line)
    return {name: name for name in names}, ranks


@parsed(_NAMES, _RANKS)
def dist_pull(_: None, arguments: Namespace) -> tuple[list[str], str | None]:
    """Parses a line without expressions. Its errors bear this function's name."""
    return names_and_ranks(arguments, "write NAME={}")


def names_and_ranks(arguments: Namespace, fix: str = "assign it to one first") -> tuple[list[str], str | None]:
    """In `-r 0 1 loss`, argparse gives the name to -r."""
    words = arguments.ranks or []
    count = next((index for index, word in enumerate(words) if index and not _PART_OF_RANKS.match(word)), len(words))
    names = " ".join([*arguments.names, *words[count:]]).replace(",", " ").split()
    if not names:
        raise OptionError("name the variables to copy")
    if odd := [name for name in names if not name.isidentifier()]:
        raise OptionError(f"{odd[0]!r} is not a variable's name: {fix.format(odd[0])}")
    return list(dict.fromkeys(names)), " ".join(words[:count]) if words else None
