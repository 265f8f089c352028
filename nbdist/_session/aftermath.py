"""What a healing has kept and what it has not, in sentences."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence, span

_NAMES_LISTED = 8
_LOSSES_LISTED = 8

Copies = Mapping[int, rq.Replica]
"""One model's replicas, by rank."""


def describe(
    stocks: Mapping[int, rq.Stock], repaired: Mapping[int, rq.Repaired], replaced: set[int], spoiled: set[str]
) -> list[str]:
    """`spoiled` holds the checksums of suspect replicas, and gains those that are new."""
    models = _replicated_models(repaired)
    for copies in models:
        # A replica that equals a sound one is sound too.
        suspect = {rank for rank, replica in copies.items() if replica.names[0] in repaired[rank].suspects}
        sound = {replica.checksum for rank, replica in copies.items() if rank not in suspect}
        spoiled.update({copies[rank].checksum for rank in suspect} - sound)
    notes = _losses(repaired, spoiled)
    notes += [note for copies in models if (note := _diverged(copies, repaired, spoiled))]
    replicated = {replica.names[0] for copies in models for replica in copies.values()}
    if alone := sorted({name for reply in repaired.values() for name in reply.suspects} - replicated):
        notes.append(f"Load {_listed(alone)} there from a checkpoint, or from a rank where it is not suspect.")
    notes += _steps_apart(repaired)
    if without_gpu := [rank for rank, stock in stocks.items() if stock.gpu_is_lost]:
        notes.append(
            f"The GPU state of {name_ranks(without_gpu)} is lost, with every tensor there. Save what you need from "
            f"the CPU, then %dist_restart {span(without_gpu)}."
        )
    if replaced:
        return notes + _lacking(replaced, stocks, repaired, spoiled)
    return [*notes, "All other variables are intact." if notes else "All variables are intact."]


def _replicated_models(repaired: Mapping[int, rq.Repaired]) -> list[Copies]:
    models: dict[str, dict[int, rq.Replica]] = collections.defaultdict(dict)
    for rank, reply in repaired.items():
        for key, replica in reply.replicas.items():
            models[key][rank] = replica
    return list(models.values())


def _losses(repaired: Mapping[int, rq.Repaired], spoiled: set[str]) -> list[str]:
    ranks_by_text = collections.defaultdict(list)
    for rank, reply in repaired.items():
        cleared = {replica.names[0] for replica in reply.replicas.values() if replica.checksum not in spoiled}
        suspects = ((name, why) for name, why in reply.suspects.items() if name not in cleared)
        for text in (*(f"The weights of `{name}` are suspect: {why}." for name, why in suspects), *reply.losses):
            ranks_by_text[text].append(rank)
    texts_by_ranks = collections.defaultdict(list)
    for text, ranks in list(ranks_by_text.items())[:_LOSSES_LISTED]:
        texts_by_ranks[name_ranks(ranks)].append(text)
    notes = [f"On {ranks}: {' '.join(texts)}" for ranks, texts in texts_by_ranks.items()]
    if others := {rank for ranks in list(ranks_by_text.values())[_LOSSES_LISTED:] for rank in ranks}:
        notes.append(f"More was cut short on {name_ranks(others)}: compute the cell's results there again.")
    return notes


def _diverged(copies: Copies, repaired: Mapping[int, rq.Repaired], spoiled: set[str]) -> str:
    sound = [rank for rank, replica in copies.items() if replica.checksum not in spoiled]
    if not sound:
        name = next(iter(copies.values())).names[0]
        return f"No rank has a replica of `{name}` that is known to be sound: load a checkpoint."
    if len({(replica.checksum, replica.steps, replica.epochs) for replica in copies.values()}) == 1:
        return ""
    source = max(sound, key=lambda rank: (copies[rank].steps, copies[rank].epochs, not repaired[rank].ran_on))
    names, only = copies[source].names, "" if len(copies) == len(repaired) else f" -r {span(copies)}"
    why = ", as when only some took the last optimizer step" if len(sound) == len(copies) else ""
    if len({(replica.checksum, replica.steps) for replica in copies.values()}) == 1:
        why = " in their learning rates, since only some took the scheduler's last step"
    return (
        f"The replicas of `{names[0]}` differ between ranks{why}. "
        f"Bring them back in step with: %dist_push {' '.join(names)} --from-rank {source}{only}"
    )


def _steps_apart(repaired: Mapping[int, rq.Repaired]) -> list[str]:
    notes = []
    for name in dict.fromkeys(name for reply in repaired.values() for name in reply.steps):
        steps = {rank: reply.steps[name] for rank, reply in repaired.items() if name in reply.steps}
        if behind := [rank for rank, count in steps.items() if count < max(steps.values())]:
            notes.append(
                f"`{name}` took fewer steps on {name_ranks(behind)}, so that part of the model missed an update. "
                "Training can go on; for exact weights, load a checkpoint."
            )
    return notes


def _lacking(
    replaced: set[int], stocks: Mapping[int, rq.Stock], repaired: Mapping[int, rq.Repaired], spoiled: set[str]
) -> list[str]:
    def sound_names(rank: int) -> list[str]:
        sound = (replica for replica in repaired[rank].replicas.values() if replica.checksum not in spoiled)
        return [name for replica in sound for name in replica.names]

    new = sentence(name_ranks(replaced, "was replaced by an empty one", "were replaced by empty ones"))
    source = max((rank for rank in stocks if rank not in replaced), key=lambda r: len(sound_names(r)), default=None)
    if source is None:
        return [f"{new}: run the set-up cells again."]
    stock = stocks[source]
    notes = [f"{new}; the other ranks keep their variables."]
    if stock.variables:
        notes.append(f"{sentence(name_ranks(replaced, 'lacks', 'lack'))} {_listed(stock.variables)}.")
    if names := sound_names(source):
        notes.append(f"To train on: %dist_push {' '.join(names)} --from-rank {source} -r {span(replaced)}")
    if stock.sharded:
        notes.append(f"The shards of {_listed(stock.sharded)} there are lost: build them again, and load a checkpoint.")
    return notes


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:_NAMES_LISTED]) + more
