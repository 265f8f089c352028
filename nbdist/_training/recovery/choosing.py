"""Decides, on the source, what a replaced rank gets, and how far each of those values can be trusted.

What was seen to differ between the ranks stays lost, and so does a variable that was never compared. Training state
is judged by identity, since many variables lead to it. Nothing that is withheld can arrive inside another value.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbdist._protocol import recovering, training
from nbdist._protocol.recovering import GROUP, Refill, Wanted
from nbdist._protocol.training import Standing
from nbdist._training.models import optimizers
from nbdist._training.models.pieces import Piece
from nbdist._training.models.state import TrainingEntry
from nbdist._training.recovery import tokens
from nbdist._training.recovery.tokens import Reading
from nbdist._training.recovery.units import Unit, Units
from nbdist._training.values import finder
from nbdist._training.values.tensors import innermost_optimizer, is_sharded

_ENDS_IN_A_NAME = re.compile(r"(\.\w+|\['[^']*'\])$")
_WEIGHTS = (training.WEIGHTS, training.FROZEN)


class Choice:
    def __init__(self, request: Refill, units: Units) -> None:
        self.withheld: dict[int, str] = dict.fromkeys(map(id, units.state.unsupported), recovering.SHARDED)
        """The reason for each object that must not reach the target, by its id."""
        self.lost: dict[str, str] = {}
        self.replicas: list[str] = []
        self.changed: list[str] = []
        self.unchanged: list[str] = []
        self.stand_ins: list[str] = []
        self.own: dict[str, dict[str, str]] = collections.defaultdict(dict)
        """The target's own literals, by variable and path."""
        self.units = [unit for name in request.wanted if name in units.variables for unit in units.of(name)]
        self._request = request
        self._holders = units.holders
        self._managed = units.managed
        self._declared: set[int] = set()
        self._trained: set[int] = set()

        reader = tokens.Reader(units.state.steps)
        readings = [list(reader.read(unit.value, unit.path)) for unit in self.units]
        self._sightings: dict[int, list[tuple[Reading, Wanted]]] = collections.defaultdict(list)
        """The places at which the variables show each parameter, optimizer, scheduler and scaler."""
        for unit, parts in zip(self.units, readings, strict=True):
            for reading in filter(_is_trained, parts):
                self._sightings[id(reading.value)].append((reading, request.wanted[unit.name]))
        for entry in units.state.entries:
            self._judge_training(entry)
        for unit, parts in zip(self.units, readings, strict=True):
            self._judge_unit(unit, parts, request.wanted[unit.name])
        self._list_attributes_of_the_target()

    def _judge_training(self, entry: TrainingEntry) -> None:
        target = self._request.target
        everything = [*entry.objects, *entry.bundle.models, *entry.bundle.parameters.values()]
        self._trained.update(map(id, everything))
        weights = [piece for piece in entry.pieces if piece.key.kind in _WEIGHTS]
        has_others = any(piece.key.peers and target not in piece.key.peers for piece in weights)
        is_shared = any(target in piece.key.peers for piece in weights)
        if any(self._standing(entry, piece) is Standing.UNSOUND for piece in entry.pieces):
            self._withhold(everything, recovering.UNSOUND)
        elif (has_others and not is_shared) or any(map(is_sharded, entry.bundle.parameters.values())):
            self._withhold(everything, recovering.SHARDED)
        elif reason := self._doubt_about_weights(entry, weights, is_shared):
            self._withhold(everything, reason)
        elif has_others:
            self.stand_ins.append(f"{entry.name}.<the parameters that DDP ignores>")
        self._withhold(filter(is_sharded, entry.bundle.optimizers), recovering.SHARDED)
        for piece in entry.pieces:
            if piece.key.kind in _WEIGHTS:
                continue
            if piece.key.kind == training.BUFFERS:
                if self._standing(entry, piece) is Standing.DIFFERED:
                    self.stand_ins.append(f"{entry.name}.<the buffers>")
            elif reason := self._doubt_about_state(entry, piece):
                self._withhold([piece.holder], reason)
        if is_shared:
            undeclared = {id(piece.holder) for piece in entry.pieces if piece.may_be_sharded}
            self._declared.update({id(each) for each in entry.objects} - undeclared)

    def _doubt_about_weights(self, entry: TrainingEntry, pieces: Sequence[Piece], is_shared: bool) -> str:
        standings = {self._standing(entry, piece) for piece in pieces}
        if Standing.DIFFERED in standings:
            return recovering.VARIES
        if Standing.MENDED in standings:
            return ""
        sightings = [each for key in entry.bundle.parameters for each in self._sightings.get(key, ())]
        for reading, wanted in sightings:
            if id(reading.value) not in self._managed:
                differs = reading.path in wanted.varied
            else:  # until DDP wrapped it, each rank may have had its own initial value
                was_wrapped = wanted.compared.get(reading.path, "").startswith(tokens.REPLICA)
                differs = was_wrapped and reading.path in wanted.apart
            if differs:
                return recovering.VARIES
        was_compared = any(reading.path in wanted.compared for reading, wanted in sightings)
        is_known = is_shared or was_compared or Standing.AGREED in standings
        return "" if is_known or not sightings else recovering.UNKNOWN

    def _doubt_about_state(self, entry: TrainingEntry, piece: Piece) -> str:
        """Judge one piece of an optimizer, a scheduler or a scaler."""
        standings = {self._standing(entry, each) for each in entry.pieces_held_by(piece.holder)}
        standing = self._standing(entry, piece)
        if standing is Standing.DIFFERED:
            return recovering.VARIES
        if standing is Standing.MENDED or (Standing.MENDED in standings and not piece.may_be_sharded):
            return ""
        sightings = self._sightings.get(id(piece.holder), [])
        for reading, wanted in sightings:
            differences = wanted.apart if id(piece.holder) in self._managed else wanted.varied
            # The parameters are judged as weights, but a shard may also consist in which of them an optimizer has.
            counts = piece.may_be_sharded or not reading.path.endswith(tokens.PARAMETERS)
            if counts and reading.path in differences and reading.path in wanted.compared:
                return recovering.VARIES
        if not piece.may_be_sharded or standing is Standing.AGREED:
            return ""
        # One of torch's own can be a shard only by which parameters it has. Any other may show that only as it steps.
        enough = tokens.PARAMETERS if optimizers.is_stock(piece.holder) else tokens.STEPPED
        for reading, wanted in sightings:
            if reading.path.endswith(enough) and reading.path in wanted.compared:
                return ""
            if reading.path.endswith(tokens.STATE) and wanted.compared.get(reading.path) == reading.token:  # unchanged
                return ""
        return recovering.MAY_BE_SHARDED

    def _judge_unit(self, unit: Unit, readings: Sequence[Reading], wanted: Wanted) -> None:
        value = unit.value
        own = {each.path: wanted.own[each.path] for each in readings if _can_be_put_back(unit, each, wanted)}
        differing = [
            each.path
            for each in readings
            if each.path in wanted.varied and each.path not in own and id(each.value) not in self._trained
        ]
        # A model, or a framework's trainer, is worth having even if it keeps a few values of the rank's own.
        is_worth_having = id(value) in self._holders or id(value) in self._trained or _has_parameters(value)
        if id(value) in self.withheld:
            self.lost[unit.label] = self.withheld[id(value)]
        elif differing and not is_worth_having:
            self.lost[unit.label] = recovering.VARIES
            if issubclass(type(value), type) and not tokens.imported_name(value):  # its instances would bring it
                self._withhold([value], recovering.VARIES)
        elif not (unit.path or unit.path in wanted.compared or is_worth_having or _is_code(value)):
            self.lost[unit.label] = recovering.UNKNOWN
        elif not tokens.imported_name(value):
            self.own[unit.name] |= own
            self.stand_ins += [unit.name + path for path in differing]
            self._list_for(unit, readings, wanted).append(unit.label)

    def _list_for(self, unit: Unit, readings: Sequence[Reading], wanted: Wanted) -> list[str]:
        is_optimizer = issubclass(type(unit.value), torch.optim.Optimizer)
        if id(innermost_optimizer(unit.value) if is_optimizer else unit.value) in self._declared:
            return self.replicas
        is_as_compared = all(wanted.compared.get(each.path, each.token) == each.token for each in readings)
        return self.unchanged if unit.path in wanted.compared and is_as_compared else self.changed

    def _list_attributes_of_the_target(self) -> None:
        """List what only the target kept in an object that is split into units."""
        paths = collections.defaultdict(list)
        for unit in self.units:
            paths[unit.name].append(unit.path)
        for name, units in paths.items():
            for path in sorted(self._request.wanted[name].only_there):
                if not any(finder.is_within(path, each) for each in units):
                    self.lost[name + path] = recovering.VARIES

    def _standing(self, entry: TrainingEntry, piece: Piece) -> Standing | None:
        return self._request.standings.get((entry.name, piece.key))

    def _withhold(self, values: Iterable[Any], reason: str) -> None:
        for value in values:
            self.withheld.setdefault(id(value), reason)


def _is_trained(reading: Reading) -> bool:
    return issubclass(type(reading.value), (torch.Tensor, *tokens.STEPPERS))


def _has_parameters(value: Any) -> bool:
    is_module = issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)
    return is_module and next(value.parameters(), None) is not None


def _is_code(value: Any) -> bool:
    """Whether the value is an import, a function, or a class that is more than a holder of settings."""
    if tokens.imported_name(value):
        return True
    if not issubclass(type(value), type):
        return tokens.is_definition(value)
    return issubclass(value, torch.nn.Module) or not tokens.class_data(value)


def _can_be_put_back(unit: Unit, reading: Reading, wanted: Wanted) -> bool:
    """Whether this is a small value of the target's own in an object, such as a sampler's `rank`, or a group."""
    if reading.path not in wanted.own or ".<" in reading.path:
        return False
    if wanted.own[reading.path].startswith(GROUP) or reading.token.startswith(GROUP):
        return True
    is_data = not unit.path and type(unit.value) in (*tokens.SCALARS, dict, list, tuple)
    return not is_data and _ENDS_IN_A_NAME.search(reading.path) is not None
