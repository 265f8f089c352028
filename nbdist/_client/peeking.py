"""The client's half of %dist_peek, which evaluates an expression without stopping a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbdist._client.expressions import check_expression
from nbdist._errors import OptionError, error_for
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report
from nbdist._transport import namespaces, values

_SECONDS_FOR_AN_EXPRESSION = 2.0
_SECONDS_FOR_THE_REPLY = 0.5
_SILENT = rq.Refusal(
    f"there was no answer in {_SECONDS_FOR_AN_EXPRESSION:g} s. The expression may be blocked or slow, or the rank "
    "stopped. A running cell goes on"
)

Ask = Callable[[rq.Request, Sequence[int], float], dict[int, Any]]


def replies_to(
    expression: str, ranks: Sequence[int], ask: Ask, not_needed: frozenset[str] | None = None
) -> dict[int, rq.Peeked | rq.Refusal]:
    request = rq.Peek(check_expression(expression), _SECONDS_FOR_AN_EXPRESSION, not_needed)
    replies = ask(request, ranks, _SECONDS_FOR_AN_EXPRESSION + _SECONDS_FOR_THE_REPLY)
    return {rank: replies.get(rank, _SILENT) for rank in ranks}


def values_of(expression: str, ranks: Sequence[int], namespace: dict[str, Any], ask: Ask) -> list[Any]:
    own = frozenset(namespaces.own_variables(namespace))
    found = []
    replies = replies_to(expression, ranks, ask, own)
    for reply in replies.values():
        if isinstance(reply, rq.Refusal):
            failed = [rank for rank, other in replies.items() if other == reply]
            summary = f"cannot peek at {expression}: on {name_ranks(failed)}, {reply.message}."
            raise error_for(Report("error", failed, summary))
        try:
            found.append(values.unpack(reply.parts, namespace, "cpu", own.__contains__).values[expression])
        except values.Unloadable as error:
            raise OptionError(f"the value is of no use to the notebook: {error}") from None
    return found
