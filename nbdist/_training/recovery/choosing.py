"""Decides, on the source, what a replaced rank gets, and how far each of those values can be trusted.

What was seen to differ between the ranks stays lost, and so does a variable that was never compared. Training state
is judged by identity, since many variables lead to it. Nothing that is withheld can arrive inside another value.

A variable that was made in the cell in which the rank died was never compared with the dead rank's. It is given only
if it is a function, a class that holds no settings, or a model on which two survivors agree. An optimizer that may be
sharded is given only if it was seen to be equal after a step, or two survivors agree on it.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._protocol import recovering
from nbdist._protocol.recovering import GROUP, Refill, Wanted
from nbdist._protocol.training import BUFFERS, FROZEN, WEIGHTS, Standing
from nbdist._torch.modules import is_initialised
from nbdist._training.models import optimizers
from nbdist._training.models.trainings import LocalPart, LocalTraining
from nbdist._training.recovery import tokens
from nbdist._training.recovery.tokens import Reading
from nbdist._training.recovery.variables import Binding, Variables
from nbdist._training.values import finder
from nbdist._training.values.tensors import innermost_optimizer, is_sharded

_ENDS_IN_A_NAME = re.compile(r"(\.\w+|\['[^']*'\])$")
_BY_POSITION = ".<"
_PARAMETERS = (WEIGHTS, FROZEN)


class _Sighting(NamedTuple):
    reading: Reading
    wanted: Wanted


class Choice:
    """The verdict on each wanted variable. The lists are those of `Refilled`, which says what they mean."""

    def __init__(self, request: Refill, variables: Variables) -> None:
        self.withheld: dict[int, str] = dict.fromkeys(map(id, variables.state.unsupported), recovering.SHARDED)
        """The reason for each object that must not reach the target, by its id."""
        self.lost: dict[str, str] = {}
        self.replicas: list[str] = []
        self.changed: list[str] = []
        self.unchanged: list[str] = []
        self.stand_ins: list[str] = []
        self.own: dict[str, dict[str, str]] = collections.defaultdict(dict)
        """The target's own literals, by variable and path."""
        self.bindings = [
            binding for name in request.wanted if name in variables.by_name for binding in variables.bindings_of(name)
        ]
        self._request = request
        self._holders = variables.holders
        self._managed = variables.managed
        self._declared: set[int] = set()
        self._trained: set[int] = set()
        self._misleading: set[int] = set()
        """The ids of readings whose path leads to another parameter on another rank."""

        reader = tokens.Reader(variables.state.steps)
        readings = [list(reader.read(binding.value, binding.path)) for binding in self.bindings]
        self._sightings: dict[int, list[_Sighting]] = collections.defaultdict(list)
        """The places at which the variables show each parameter, optimizer, scheduler and scaler."""
        for binding, its_readings in zip(self.bindings, readings, strict=True):
            for reading in filter(_is_trained, its_readings):
                self._sightings[id(reading.value)].append(_Sighting(reading, request.wanted[binding.name]))
        for training in variables.state.trainings:
            self._judge_training(training)
        for binding, its_readings in zip(self.bindings, readings, strict=True):
            self._judge_binding(binding, its_readings, request.wanted[binding.name])
        self._list_attributes_of_the_target()

    def _judge_training(self, training: LocalTraining) -> None:
        target = self._request.target
        everything = [*training.objects, *training.models, *training.parameters.values()]
        self._trained.update(map(id, everything))
        weights = [part for part in training.parts if part.key.kind in _PARAMETERS]
        has_others = any(part.key.peers and target not in part.key.peers for part in weights)
        is_shared = any(target in part.key.peers for part in weights)
        if any(self._standing(training, part) is Standing.UNSOUND for part in training.parts):
            self._withhold(everything, recovering.UNSOUND)
        elif (has_others and not is_shared) or any(map(is_sharded, training.parameters.values())):
            self._withhold(everything, recovering.SHARDED)
        else:
            reason = self._doubt_about_weights(training, weights, is_shared)
            if reason:
                self._withhold(everything, reason)
            elif has_others:
                self.stand_ins.append(f"{training.name}.<the parameters that DDP ignores>")
        self._withhold(filter(is_sharded, training.optimizers), recovering.SHARDED)
        for part in training.parts:
            if part.key.kind in _PARAMETERS:
                continue
            if part.key.kind == BUFFERS:
                if self._standing(training, part) is Standing.DIFFERED:
                    self.stand_ins.append(f"{training.name}.<the buffers>")
                continue
            reason = self._doubt_about_state(training, part)
            if reason:
                self._withhold([part.holder], reason)
        if is_shared:
            undeclared = {id(part.holder) for part in training.parts if part.may_be_sharded}
            self._declared.update({id(each) for each in training.objects} - undeclared)

    def _doubt_about_weights(self, training: LocalTraining, parts: Sequence[LocalPart], is_shared: bool) -> str:
        """Return why the target must not get these weights, or "" if it may."""
        standings = {self._standing(training, part) for part in parts}
        if Standing.DIFFERED in standings:
            return recovering.VARIES
        if Standing.MENDED in standings:
            return ""
        has_the_same_parameters = not any(
            reading.path.endswith(tokens.PARAMETERS) and reading.path in wanted.varied
            for optimizer in training.optimizers
            for reading, wanted in self._sightings.get(id(optimizer), ())
        )
        sightings = []
        for key in training.parameters:
            of_parameter = self._sightings.get(key, [])
            sightings += of_parameter
            for sighting in filter(self._shows_a_difference, of_parameter):
                if not (has_the_same_parameters and _is_contradicted(sighting, of_parameter)):
                    return recovering.VARIES
                self._misleading.add(id(sighting.reading))
        sightings = [each for each in sightings if id(each.reading) not in self._misleading]
        was_compared = any(reading.path in wanted.compared for reading, wanted in sightings)
        is_known = is_shared or was_compared or Standing.AGREED in standings
        return "" if is_known or not sightings else recovering.UNKNOWN

    def _shows_a_difference(self, sighting: _Sighting) -> bool:
        reading, wanted = sighting
        if id(reading.value) not in self._managed:
            return reading.path in wanted.varied
        # Until DDP wrapped it, each rank may have had its own initial value.
        was_wrapped = wanted.compared.get(reading.path, "").startswith(tokens.REPLICA)
        return was_wrapped and reading.path in wanted.apart

    def _doubt_about_state(self, training: LocalTraining, part: LocalPart) -> str:
        """Return why the target must not get this part of an optimizer, a scheduler or a scaler, or ""."""
        standings = {self._standing(training, each) for each in training.parts_held_by(part.holder)}
        standing = self._standing(training, part)
        if standing is Standing.DIFFERED:
            return recovering.VARIES
        if standing is Standing.MENDED or (Standing.MENDED in standings and not part.may_be_sharded):
            return ""
        sightings = self._sightings.get(id(part.holder), [])
        for reading, wanted in sightings:
            differences = wanted.apart if id(part.holder) in self._managed else wanted.varied
            # The parameters are judged as weights, but a shard may also consist in which of them an optimizer has.
            counts = part.may_be_sharded or not reading.path.endswith(tokens.PARAMETERS)
            if counts and reading.path in differences and reading.path in wanted.compared:
                return recovering.VARIES
        if not part.may_be_sharded or standing is Standing.AGREED:
            return ""
        # One of torch's own can be a shard only by which parameters it has. Any other may show that only as it steps.
        enough = tokens.PARAMETERS if optimizers.is_stock(part.holder) else tokens.STEPPED
        for reading, wanted in sightings:
            if reading.path.endswith(enough) and reading.path in wanted.compared:
                return ""
            if reading.path.endswith(tokens.STATE) and wanted.compared.get(reading.path) == reading.token:  # unchanged
                return ""
        return recovering.MAY_BE_SHARDED

    def _judge_binding(self, binding: Binding, readings: Sequence[Reading], wanted: Wanted) -> None:
        value = binding.value
        own = {each.path: wanted.own[each.path] for each in readings if _can_be_put_back(binding, each, wanted)}
        differing = [
            each.path
            for each in readings
            if each.path in wanted.varied and each.path not in own and id(each.value) not in self._trained
        ]
        # A model, or a framework's trainer, is worth having even if it keeps a few values of the rank's own.
        is_worth_having = id(value) in self._holders or id(value) in self._trained or _has_parameters(value)
        if id(value) in self.withheld:
            self.lost[binding.label] = self.withheld[id(value)]
        elif any(id(each) in self._misleading for each in readings):
            self.lost[binding.label] = recovering.VARIES
        elif differing and not is_worth_having:
            self.lost[binding.label] = recovering.VARIES
            if issubclass(type(value), type) and not tokens.imported_name(value):  # its instances would bring it
                self._withhold([value], recovering.VARIES)
        elif not (binding.path or binding.path in wanted.compared or is_worth_having or _is_code(value)):
            self.lost[binding.label] = recovering.UNKNOWN
        elif not tokens.imported_name(value):
            self.own[binding.name] |= own
            self.stand_ins += [binding.name + path for path in differing]
            self._list_for(binding, readings, wanted).append(binding.label)

    def _list_for(self, binding: Binding, readings: Sequence[Reading], wanted: Wanted) -> list[str]:
        """Return the list that says how far the copy of this binding can be trusted."""
        is_optimizer = issubclass(type(binding.value), torch.optim.Optimizer)
        if id(innermost_optimizer(binding.value) if is_optimizer else binding.value) in self._declared:
            return self.replicas
        is_as_compared = all(wanted.compared.get(each.path, each.token) == each.token for each in readings)
        return self.unchanged if binding.path in wanted.compared and is_as_compared else self.changed

    def _list_attributes_of_the_target(self) -> None:
        """List what only the target kept in an object that is split into bindings."""
        paths = collections.defaultdict(list)
        for binding in self.bindings:
            paths[binding.name].append(binding.path)
        for name, bound in paths.items():
            for path in sorted(self._request.wanted[name].only_there):
                if not any(finder.is_within(path, each) for each in bound):
                    self.lost[name + path] = recovering.VARIES

    def _standing(self, training: LocalTraining, part: LocalPart) -> Standing | None:
        return self._request.standings.get((training.name, part.key))

    def _withhold(self, values: Iterable[Any], reason: str) -> None:
        for value in values:
            self.withheld.setdefault(id(value), reason)


def _is_contradicted(differing: _Sighting, sightings: Sequence[_Sighting]) -> bool:
    """Whether only the path differs between the ranks, and not the parameter to which it leads here.

    That is so of `p` when the ranks have stopped at different turns of a loop over parameters. It takes a comparison by
    another path that is no older, unless this path goes by position, as into a view of a dict, and the other by name.
    """
    path = differing.reading.path
    for reading, wanted in sightings:
        if reading.path in wanted.varied:
            continue
        if _BY_POSITION in path and _BY_POSITION not in reading.path:
            return True
        if reading.path in wanted.compared:
            was_read_together = wanted.compared[reading.path] == differing.wanted.compared.get(path)
            if was_read_together or path not in differing.wanted.apart:
                return True
    return False


def _is_trained(reading: Reading) -> bool:
    return issubclass(type(reading.value), (torch.Tensor, *tokens.STEPPERS))


def _has_parameters(value: Any) -> bool:
    is_module = issubclass(type(value), torch.nn.Module) and is_initialised(value)
    return is_module and next(value.parameters(), None) is not None


def _is_code(value: Any) -> bool:
    """Whether the value is an import, a function, or a class that is more than a holder of settings."""
    if tokens.imported_name(value):
        return True
    if not issubclass(type(value), type):
        return tokens.is_definition(value)
    return issubclass(value, torch.nn.Module) or not tokens.class_data(value)


def _can_be_put_back(binding: Binding, reading: Reading, wanted: Wanted) -> bool:
    """Whether this is a small value of the target's own in an object, such as a sampler's `rank`, or a group."""
    if reading.path not in wanted.own or _BY_POSITION in reading.path:
        return False
    if wanted.own[reading.path].startswith(GROUP) or reading.token.startswith(GROUP):
        return True
    is_data = not binding.path and type(binding.value) in (*tokens.SCALARS, dict, list, tuple)
    return not is_data and _ENDS_IN_A_NAME.search(reading.path) is not None
