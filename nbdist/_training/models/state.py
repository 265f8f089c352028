"""All the training state of a rank at one moment. A check that raises is listed as unchecked, and does no harm."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nbdist._protocol import training
from nbdist._protocol.training import Part, PartKey, Position, Survey, Training, quoted
from nbdist._torch import patches
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.bundles import Bundle, bundles_of, name_of
from nbdist._training.models.pieces import Peers, Piece, pieces_of, whole
from nbdist._training.steps import Steps
from nbdist._training.values import finder
from nbdist._training.values.fingerprint import fingerprint
from nbdist._training.values.tensors import is_finite, is_zero


@dataclass
class TrainingEntry:
    name: str
    bundle: Bundle
    team: Peers
    pieces: list[Piece]

    @property
    def objects(self) -> list[Any]:
        return list({id(piece.holder): piece.holder for piece in self.pieces}.values())

    def pieces_held_by(self, holder: Any) -> list[Piece]:
        return self._pieces_by_holder[id(holder)]

    @functools.cached_property
    def _pieces_by_holder(self) -> dict[int, list[Piece]]:
        pieces = collections.defaultdict(list)
        for piece in self.pieces:
            pieces[id(piece.holder)].append(piece)
        return pieces


class TrainingState:
    def __init__(self, found: finder.Found, steps: Steps) -> None:
        self.found = found
        self.entries: list[TrainingEntry] = []
        self.unchecked: list[str] = []
        self.unsupported: list[Any] = []
        """The modules whose state an adapter cannot check, such as DeepSpeed's engines."""
        self.steps = steps
        if not found.is_complete:
            self.unchecked.append(
                f"whatever the search for models did not reach (it ends at {finder.MAX_OBJECTS:,} objects)"
            )
        with self._or_unchecked("any model"):
            self._collect()

    def survey(self, suspects: Mapping[str, str], ran_on: bool) -> Survey:
        trainings = []
        for entry in self.entries:
            with self._or_unchecked(quoted(entry.name)):
                trainings.append(self._describe(entry, suspects))
        missing = {name: why for name, why in patches.failed().items() if name in FEATURES}
        blind = [f"{name}, which this version of torch hides ({why})" for name, why in missing.items() if self.entries]
        return Survey(tuple(trainings), (*self.unchecked, *blind), ran_on)

    def _collect(self) -> None:
        found = self.found
        peers: dict[int, Peers] = {}
        teams: dict[int, set[int]] = {}
        for adapter in ADAPTERS:
            with self._or_unchecked(f"{adapter.name} models"):
                for layout in adapter.layouts(found):
                    for parameter in layout.parameters:
                        peers[id(parameter)] = layout.peers
                        teams[id(parameter)] = {*layout.team}
                for holder, reason in adapter.cannot_check(found):
                    self.unchecked.append(f"{quoted(found.name(holder))}, {reason}")
                    self.unsupported += [holder] * isinstance(holder, torch.nn.Module)
        hidden = {id(parameter) for module in self.unsupported for parameter in module.parameters()}
        for bundle in bundles_of(found):
            name = name_of(found, (bundle.models or bundle.optimizers)[0])
            if hidden.isdisjoint(bundle.parameters) and not any(
                self._is_held_by_unsupported(each) for each in bundle.optimizers
            ):
                team = tuple(sorted(set().union(*(teams.get(key, ()) for key in bundle.parameters))))
                with self._or_unchecked(quoted(name)):
                    self.entries.append(
                        TrainingEntry(name, bundle, team, list(pieces_of(bundle, peers, team, self.steps)))
                    )
        for scaler in filter(torch.amp.GradScaler.is_enabled, found.of_type(torch.amp.GradScaler)):
            piece = whole(PartKey(training.SCALE, 0, ()), scaler, self.steps.history(scaler).position, {})
            self.entries.append(TrainingEntry(found.name(scaler), Bundle(), (), [piece]))

    def _is_held_by_unsupported(self, value: Any) -> bool:
        """Whether the value is held by a module that nbdist cannot check, such as a DeepSpeed engine."""
        while value is not None and not any(value is module for module in self.unsupported):
            value = self.found.parent(value)
        return value is not None

    def _describe(self, entry: TrainingEntry, suspects: Mapping[str, str]) -> Training:
        parts = []
        for piece in entry.pieces:
            checksum = "" if len(piece.key.peers) == 1 else fingerprint(piece.read())
            holder = name_of(self.found, piece.holder)
            parts.append(Part(piece.key, holder, checksum, piece.position, piece.samples, piece.may_be_sharded))
        bundle = entry.bundle
        histories = [self.steps.history(each) for each in (*bundle.optimizers, *bundle.schedulers)]
        aliases = {entry.name, *(alias for each in entry.objects for alias in self.found.aliases(each))}
        return Training(
            entry.name,
            frozenset(alias for alias in aliases if " inside " not in alias or alias == entry.name),
            self.steps.history(entry.objects[0]).serial,
            tuple(parts),
            entry.team,
            _total([history.position for history in histories] or [parts[0].position]),
            any(self.steps.history(optimizer).cut_short for optimizer in bundle.optimizers),
            all(is_finite(t) for p in entry.pieces if p.key.kind == training.WEIGHTS for t in p.read()),
            next(filter(None, (suspects.get(name_of(self.found, model)) for model in bundle.models)), ""),
            any(map(is_zero, bundle.optimizers)),
        )

    @contextlib.contextmanager
    def _or_unchecked(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.unchecked.append(f"{what}, where the check failed ({brief(error)})")


FEATURES = ("steps", "hooks of optimizers", *(adapter.name for adapter in ADAPTERS))


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _total(positions: list[Position]) -> Position:
    latest = max(cell for cell, _ in positions)
    return latest, sum(count for cell, count in positions if cell == latest)
