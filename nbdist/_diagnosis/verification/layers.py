"""The table of a verification: each layer's errors against their tolerances, with like layers folded."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from nbdist._diagnosis.verification.fits import Fit
from nbdist._diagnosis.verification.placing import Cause, Sighting, is_inside, parent_of
from nbdist._protocol.ranks import span
from nbdist._protocol.report import Layer, LayerError

LARGEST_ERROR = 1e30
"""It stands for NaN and infinity, which JSON lacks."""

_MAX_ROWS = 32
_LIKE_LAYERS = 3


def layers_of(
    forward: Sequence[Sighting], backward: Sequence[Sighting], fits: Mapping[str, Fit], cause: Cause | None
) -> list[Layer]:
    """Return a row for each module with parameters, and for the cause, in the order of the pass that is at fault."""
    culprit = None if cause is None else _module_of(cause.name) if cause.phase == "gradient" else cause.name
    errors: dict[str, list[tuple[str, Fit]]] = collections.defaultdict(list)
    for name, fit in fits.items():
        errors[_module_of(name)].append(("gradient", fit))
    shown = {*errors, culprit}
    for phase, sightings in (("forward", forward), ("backward", backward)):
        for each in sightings:
            if each.leaves and each.module in shown and not each.is_harmless:
                errors[each.module].append((phase, each.fit))
    if cause and cause.sighting:
        errors[cause.name].append(("forward" if cause.phase == "forward" else "backward", cause.fit))

    modules = _in_forward_order(list(errors), forward)
    if cause and cause.phase in ("loss", "backward"):
        modules.reverse()

    rows: dict[str, list[str]] = collections.defaultdict(list)
    labels = _labels(modules, culprit)
    for module in modules:
        rows[labels[module]].append(module)
    return [
        _layer(label, [errors[each] for each in members], culprit in members, cause) for label, members in rows.items()
    ]


def finite(number: float) -> float:
    return min(number, LARGEST_ERROR)


def _in_forward_order(modules: Sequence[str], forward: Sequence[Sighting]) -> list[str]:
    """A module that was not seen to run follows the one that is defined before it."""
    ends = {each.module: position for position, each in reversed(list(enumerate(forward))) if each.leaves}
    positions = {}
    position = -1
    for module in modules:
        position = ends.get(module, position if module else len(forward))
        positions[module] = position
    return sorted(modules, key=positions.__getitem__)


def _module_of(parameter: str) -> str:
    return parent_of(parameter) or parameter


def _layer(label: str, members: Sequence[Sequence[tuple[str, Fit]]], is_cause: bool, cause: Cause | None) -> Layer:
    worst: dict[str, LayerError] = {}
    for phase, fit in (each for member in members for each in member):
        error, tolerance = map(finite, fit.excess)
        if phase not in worst or error * worst[phase].tolerance > worst[phase].error * tolerance:
            worst[phase] = LayerError(phase, error, tolerance)
    is_off = any(each.error > each.tolerance for each in worst.values())
    if is_cause:
        label = label or ("the loss" if cause and cause.phase == "loss" else "the model")
    follows = is_off and not is_cause and cause is not None and cause.phase != "gradient"
    return Layer(label, list(worst.values()), is_cause, follows)


def _labels(modules: Sequence[str], culprit: str | None) -> dict[str, str]:
    numbers: dict[str, set[int]] = collections.defaultdict(set)
    for module in modules:
        parts = module.split(".")
        for position, part in enumerate(parts):
            if part.isdecimal():
                numbers[_pattern(parts[:position])].add(int(part))
    labels = {module: _label(module, numbers, culprit) for module in modules}
    depth = max(len(label.split(".")) for label in labels.values())
    while len(set(labels.values())) > _MAX_ROWS and depth > 1:
        depth -= 1
        labels = {
            module: label if module == culprit else ".".join(label.split(".")[:depth])
            for module, label in labels.items()
        }
    return labels


def _label(module: str, numbers: Mapping[str, set[int]], culprit: str | None) -> str:
    """Numbered siblings share their rows. Beside the cause's own layer, all before it are one row, and all after."""
    parts = module.split(".")
    label: list[str] = []
    for position, part in enumerate(parts):
        siblings = numbers.get(_pattern(parts[:position]), set())
        if not part.isdecimal() or len(siblings) < _LIKE_LAYERS:
            label.append(part)
            continue
        culprits = _number_in(culprit, parts[:position])
        if culprits is None:
            label.append(span(siblings))
        elif culprits == int(part):
            label.append(part)
        else:
            same_side = (each for each in siblings if each != culprits and (each < culprits) == (int(part) < culprits))
            return ".".join([*label, span(same_side)])
    return ".".join(label)


def _number_in(culprit: str | None, parents: Sequence[str]) -> int | None:
    """Return the number of the child of these parents that has the cause, if one has."""
    if not culprit or not is_inside(culprit, ".".join(parents)):
        return None
    part = next(iter(culprit.split(".")[len(parents) :]), "")
    return int(part) if part.isdecimal() else None


def _pattern(parts: Iterable[str]) -> str:
    return ".".join("0" if part.isdecimal() else part for part in parts)
