"""Asks the ranks what they hold, and puts their answers side by side."""

from __future__ import annotations

import ast
import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from nbdist._errors import OptionError
from nbdist._protocol.memory import Inventory, RankInventory, TakeInventory
from nbdist._protocol.requests import Refusal, Request
from nbdist._protocol.sharding import DescribeSharding, Holdings, Shard, Sharding, reasons_for

_SECONDS_TO_EVALUATE = 5.0
_SECONDS_TO_ANSWER = 20.0
_TENSORS_OF_ALL_RANKS = 400_000
_MIN_TENSORS_OF_A_RANK = 2000
_SILENT = "no answer. %dist_status and %dist_stacks may show why"

AskRanks = Callable[[Request, None, float], Mapping[int, Any]]


def inventory(ask: AskRanks, world_size: int) -> Inventory:
    answers, absent = _answers(ask, TakeInventory(), RankInventory, world_size)
    memory = [dataclasses.replace(each, rank=rank) for rank, answer in answers.items() for each in answer.memory]
    variables = {rank: answer.variables for rank, answer in answers.items()}
    partly_searched = [rank for rank, answer in answers.items() if not answer.is_complete]
    return Inventory(memory, variables, max(answer.omitted for answer in answers.values()), partly_searched, absent)


def sharding(ask: AskRanks, world_size: int, expression: str) -> Sharding:
    try:
        expression = ast.unparse(ast.parse(expression.strip(), mode="eval"))
    except (SyntaxError, ValueError):
        raise OptionError(f"cannot read {expression!r}: name one value, as in %dist_show trainer.model") from None
    most = max(_MIN_TENSORS_OF_A_RANK, _TENSORS_OF_ALL_RANKS // world_size)
    request = DescribeSharding(expression, _SECONDS_TO_EVALUATE, most_tensors=most)
    answers, absent = _answers(ask, request, Holdings, world_size)
    tensors: dict[str, dict[int, Shard]] = collections.defaultdict(dict)
    remarks = collections.defaultdict(list)
    for rank, holdings in answers.items():
        for name, shard in holdings.tensors.items():
            tensors[name][rank] = shard
        for remark in holdings.remarks:
            remarks[remark].append(rank)
    kinds = {rank: holdings.kind for rank, holdings in answers.items()}
    omitted = max(holdings.omitted for holdings in answers.values())
    trusted = {name: _without_doubtful_slices(shards) for name, shards in tensors.items()}
    return Sharding(expression, kinds, trusted, omitted, dict(remarks), absent)


def _without_doubtful_slices(shards: dict[int, Shard]) -> dict[int, Shard]:
    """If one rank's part does not fit the placements, a peer's that happens to fit may lie elsewhere too."""
    doubtful: set[int] = set()
    shapes: dict[int, tuple[int, ...]] = {}
    for rank, shard in shards.items():
        if shard.mesh and (shard.ranges is None or shapes.setdefault(shard.mesh.ranks[0], shard.shape) != shard.shape):
            doubtful.update(shard.mesh.ranks, [rank])
    return {rank: dataclasses.replace(each, ranges=None) if rank in doubtful else each for rank, each in shards.items()}


def _answers(ask: AskRanks, request: Request, kind: type, world_size: int) -> tuple[dict[int, Any], dict[int, str]]:
    """Return the ranks' answers, and the reason for each rank that gave none. Raise if no rank gave one."""
    replies = ask(request, None, _SECONDS_TO_ANSWER)
    answers = {rank: replies[rank] for rank in sorted(replies) if isinstance(replies[rank], kind)}
    absent = {
        rank: reply.message if isinstance(reply := replies.get(rank), Refusal) else _SILENT
        for rank in range(world_size)
        if rank not in answers
    }
    if not answers:
        raise OptionError(" ".join(reasons_for(absent)))
    return answers, absent
