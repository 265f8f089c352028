"""Magics for a cell that is still running."""

from __future__ import annotations

import collections
import textwrap
from argparse import Namespace

from IPython.core.magic import line_magic, magics_class, no_var_expand

from nbdist._client import peeking
from nbdist._errors import OptionError
from nbdist._magics.expressions import split_off_ranks, with_commas
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import documented, option, parsed, plain_errors
from nbdist._protocol.ranks import name_ranks, span
from nbdist._protocol.requests import Peeked, Refusal


@magics_class
class LiveMagics(MagicGroup):
    @no_var_expand
    @line_magic
    @plain_errors
    @documented(
        option("values", nargs="+", metavar="EXPR", help="one or more, with commas or spaces between them"),
        option("-r", "--ranks", nargs="+", help="such as 0,2-3; all by default"),
    )
    def dist_peek(self, line: str) -> None:
        """Evaluate an expression on each rank, at once, and without stopping a cell.

        It sees the variables of the running function too, and may not communicate.

        Example::

            %dist_peek step, loss
            %dist_peek -r 0 batch["x"].shape
        """
        expression, ranks = split_off_ranks(line)
        if not expression:
            raise OptionError("say what to look at, as in %dist_peek loss")
        session = self.notebook.running_session()
        alike: dict[Peeked | Refusal, list[int]] = collections.defaultdict(list)
        replies = peeking.replies_to(with_commas(expression), session.select(ranks), session.ask_ranks)
        for rank, reply in replies.items():
            alike[reply].append(rank)
        problems = [f"on {name_ranks(some)}, {r.message}" for r, some in alike.items() if isinstance(r, Refusal)]
        if len(problems) == len(alike):
            raise OptionError("; ".join(problems))
        for reply, some in alike.items():
            label = f"[{span(some)}] "
            print(label + textwrap.indent(_text(reply), " " * len(label)).lstrip(" "))

    @line_magic
    @parsed()
    def dist_pause(self, arguments: Namespace) -> None:
        """Hold the background cell between two steps, the same on all ranks. Cells then run, and may communicate."""
        print(f"{self.notebook.running_session().pause()} %dist_resume goes on with it.")

    @line_magic
    @parsed()
    def dist_resume(self, arguments: Namespace) -> None:
        """Go on with the paused cell."""
        print(self.notebook.running_session().resume())


def _text(reply: Peeked | Refusal) -> str:
    if isinstance(reply, Refusal):
        return f"No value: {reply.message}."
    return reply.text + (f"   (in {reply.function})" if reply.function else "")
