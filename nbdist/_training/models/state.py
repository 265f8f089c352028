"""All the training state of a rank at one moment. A check that raises is listed as unchecked, and does no harm."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbdist._protocol.training import FROZEN, OPTIMIZER, WEIGHTS, Part, Position, Survey, Training, quoted
from nbdist._torch import patches
from nbdist._training.errors import brief
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.parts import part_of_scaler, parts_of
from nbdist._training.models.trainings import LocalPart, LocalTraining, Peers, name_of, trainings_in
from nbdist._training.steps import Steps
from nbdist._training.values import finder
from nbdist._training.values.fingerprint import fingerprint, leaves_of
from nbdist._training.values.tensors import is_finite, is_zero, local_part

_FEATURES = ("steps", "hooks of optimizers", *(adapter.name for adapter in ADAPTERS))
"""The patches without which the state cannot be judged."""


class TrainingState:
    """The trainings that the variables lead to. Drop it after use, since it keeps alive what the user deletes."""

    def __init__(self, namespace: Mapping[str, Any], steps: Steps) -> None:
        self.found = finder.Found(namespace)
        self.steps = steps
        self.trainings: list[LocalTraining] = []
        self.unchecked: list[str] = []
        self.unsupported: list[Any] = []
        """The modules whose state an adapter cannot check, such as DeepSpeed's engines."""
        self._peers: dict[int, Peers] = {}
        self._teams: dict[int, Peers] = {}
        """Both by the id of a parameter."""
        if not self.found.is_complete:
            limit = f"it ends at {finder.MAX_OBJECTS:,} objects"
            self.unchecked.append(f"whatever the search for models did not reach ({limit})")
        with self._or_unchecked("any model"):
            self._ask_adapters()
            self._collect_trainings()
            self._collect_scalers()

    def survey(self, suspects: Mapping[str, str], ran_on: bool, expects_nan: bool = False) -> Survey:
        """Describe the state for the coordinator. `suspects` says, by name, why a model's weights may be wrong.

        Trained weights are always searched for NaN. The rest costs another pass, which is made only with a reason.
        """
        described = []
        with_nan: list[str] = []
        for training in self.trainings:
            with self._or_unchecked(quoted(training.name)):
                described.append(self._describe(training, suspects))
                if expects_nan or not described[-1].is_finite:
                    with_nan += [name_of(self.found, part.holder) for part in training.parts if _holds_nan(part)]
        unchecked = list(self.unchecked)
        for feature, reason in patches.failed().items():
            if feature in _FEATURES and self.trainings:
                unchecked.append(f"{feature}, which this version of torch hides ({reason})")
        return Survey(tuple(described), tuple(unchecked), ran_on, tuple(dict.fromkeys(with_nan)))

    def _ask_adapters(self) -> None:
        for adapter in ADAPTERS:
            with self._or_unchecked(f"{adapter.name} models"):
                for layout in adapter.layouts(self.found):
                    for parameter in layout.parameters:
                        self._peers[id(parameter)] = layout.peers
                        self._teams[id(parameter)] = layout.team
                for holder, reason in adapter.cannot_check(self.found):
                    self.unchecked.append(f"{quoted(self.found.name(holder))}, {reason}")
                    if isinstance(holder, torch.nn.Module):
                        self.unsupported.append(holder)

    def _collect_trainings(self) -> None:
        unsupported_parameters = {id(parameter) for module in self.unsupported for parameter in module.parameters()}
        for training in trainings_in(self.found):
            if not unsupported_parameters.isdisjoint(training.parameters):
                continue
            if any(map(self._is_held_by_unsupported, training.optimizers)):
                continue
            training.name = name_of(self.found, (training.models or training.optimizers)[0])
            teams = {self._teams.get(key, ()) for key in training.parameters}
            training.team = tuple(sorted({rank for team in teams for rank in team}))
            with self._or_unchecked(quoted(training.name)):
                training.parts = parts_of(training, self._peers, self.steps)
                self.trainings.append(training)

    def _collect_scalers(self) -> None:
        for scaler in self.found.of_type(torch.amp.GradScaler):
            if torch.amp.GradScaler.is_enabled(scaler):
                part = part_of_scaler(scaler, self.steps)
                self.trainings.append(LocalTraining(name=self.found.name(scaler), parts=[part]))

    def _is_held_by_unsupported(self, value: Any) -> bool:
        while value is not None:
            if any(value is module for module in self.unsupported):
                return True
            value = self.found.parent(value)
        return False

    def _describe(self, training: LocalTraining, suspects: Mapping[str, str]) -> Training:
        parts = tuple(map(self._describe_part, training.parts))
        positions = [self.steps.history(each).position for each in (*training.optimizers, *training.schedulers)]
        aliases = {alias for each in training.objects for alias in self.found.aliases(each) if " inside " not in alias}
        weights = [tensor for part in training.parts if part.key.kind == WEIGHTS for tensor in part.read()]
        suspicions = [suspects.get(name_of(self.found, model), "") for model in training.models]
        return Training(
            name=training.name,
            aliases=frozenset({training.name, *aliases}),
            serial=self.steps.history(training.objects[0]).serial,
            parts=parts,
            team=training.team,
            position=_total(positions or [parts[0].position]),
            is_finite=all(map(is_finite, weights)),
            suspect=next(filter(None, suspicions), ""),
            uses_zero=any(map(is_zero, training.optimizers)),
        )

    def _describe_part(self, part: LocalPart) -> Part:
        is_shard = len(part.key.peers) == 1
        checksum = "" if is_shard else fingerprint(part.read())
        holder = name_of(self.found, part.holder)
        cut_short = self.steps.any_was_cut_short(part.updaters)
        return Part(part.key, holder, checksum, part.position, part.samples, part.may_be_sharded, cut_short)

    @contextlib.contextmanager
    def _or_unchecked(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.unchecked.append(f"{what}, where the check failed ({brief(error)})")


def _holds_nan(part: LocalPart) -> bool:
    """Whether weights or an optimizer's state hold NaN or inf. As for --check, -inf passes for a mask."""
    if part.key.kind not in (WEIGHTS, FROZEN, OPTIMIZER):
        return False
    tensors = [local_part(leaf) for leaf in leaves_of(part.read()).values() if isinstance(leaf, torch.Tensor)]
    return any(not is_finite(each) and (each.isnan().any() or each.isposinf().any()) for each in tensors)


def _total(positions: list[Position]) -> Position:
    """Return the latest cell of these positions, with the sum of the steps that were taken in it."""
    latest = max(cell for cell, _ in positions)
    return latest, sum(count for cell, count in positions if cell == latest)
