"""Finds where a difference begins: the first tensor that is wrong, and that the code around it does not put right."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbdist._diagnosis.verification.fits import Fit, fit_of, tolerance_of, wrong_among
from nbdist._protocol.report import Phase
from nbdist._protocol.verification import Activation, Measurement, Verification


@dataclass(frozen=True)
class Sighting:
    """An activation, or its gradient, in the order in which its pass has computed it."""

    module: str
    leaves: bool
    """The module has computed it: it is an output in the forward pass, or an input's gradient in the backward pass."""
    tensor: int
    measurement: Measurement
    fit: Fit
    """In the backward pass, this is after dividing by the scale that the gradients had so far."""
    scale: float = 1.0
    is_of_a_part: bool = False
    is_harmless: bool = False
    """It is wrong only for a while, as a partial sum is before its all_reduce."""

    @property
    def is_wrong(self) -> bool:
        return not (self.fit.agrees or self.is_harmless)

    @property
    def summed(self) -> Fit | None:
        """How the sum over the ranks fits, if they hold unequal values for the same part."""
        sums = self.measurement.sums
        return _rescaled(fit_of(sums, self.fit.allowed), self.scale) if sums else None

    @property
    def is_partial(self) -> bool:
        return not self.fit.agrees and self.summed is not None and self.summed.agrees


@dataclass(frozen=True)
class Cause:
    phase: Phase
    name: str
    fit: Fit
    sighting: Sighting | None = None
    """The wrong activation, or its gradient. There is none in the phase `gradient`."""
    is_input: bool = False
    """It is what the model is given that differs."""


def forward_pass(activations: Sequence[Activation]) -> list[Sighting]:
    sightings = []
    for each in activations:
        if each.value:
            fit = fit_of(each.value.pieces, tolerance_of(each.value))
            sightings.append(
                Sighting(each.module, each.is_output, each.tensor, each.value, fit, is_of_a_part=each.is_of_a_part)
            )
    return _with_harmless(sightings)


def backward_pass(activations: Sequence[Activation]) -> list[Sighting]:
    """A rank's own loss has a scale of its own, such as the number of ranks under DDP. So only changes of it count."""
    sightings: list[Sighting] = []
    scale = None
    for each in reversed(activations):
        if each.gradient is None or not _is_the_same_tensor(each.value):
            continue
        fit = fit_of(each.gradient.pieces, tolerance_of(each.gradient))
        if scale is None:
            if each.is_of_a_part and not fit.factor:
                continue
            scale = fit.factor or 1.0
        sightings.append(
            Sighting(
                each.module,
                not each.is_output,
                each.tensor,
                each.gradient,
                _rescaled(fit, scale),
                scale,
                each.is_of_a_part,
            )
        )
    return _with_harmless(sightings)


def find_cause(
    verification: Verification, forward: Sequence[Sighting], backward: Sequence[Sighting], fits: Mapping[str, Fit]
) -> Cause:
    """Call this only if some gradient differs."""
    wrong = wrong_among(fits)
    fits = {name: fit for name, fit in fits.items() if name in wrong or not fit.is_faint}
    if cause := _cause_among(forward, "forward"):
        return cause
    inputs = [each for each in forward if not each.module and not each.leaves and not each.is_of_a_part]
    if inputs and max(each.measurement.coverage for each in inputs) < 1:
        return Cause("forward", "", fits[wrong[0]], inputs[0], is_input=True)

    if backward and backward[0].is_wrong:
        return Cause("loss", "", backward[0].fit, backward[0])
    cause = _cause_among(backward, "backward")
    if cause and _explains(cause, backward, fits):
        return cause

    factor = common_factor(list(fits.values()))
    if backward and factor:
        scale = backward[0].scale
        tolerance = statistics.median(fits[name].scale_tolerance for name in wrong)
        world_size = verification.world_size
        if _is_usual(scale / factor, world_size, tolerance) and not _is_usual(scale, world_size, tolerance):
            return Cause("loss", "", replace(fits[wrong[0]], scale=factor), backward[0])
    return Cause("gradient", wrong[0], replace(fits[wrong[0]], scale=factor) if factor else fits[wrong[0]])


def common_factor(fits: Sequence[Fit]) -> float | None:
    """Return the one factor that explains all of these fits, if there is one. The tightest fits count the most."""
    if any(fit.factor is None for fit in fits):
        return None
    weights = [1 / max(fit.scale_tolerance, math.ulp(1.0)) ** 2 for fit in fits]
    factor = sum(fit.scale * weight for fit, weight in zip(fits, weights, strict=True)) / sum(weights)
    return factor if all(fit.has_scale(factor) for fit in fits) else None


def is_inside(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_the_same_tensor(value: Measurement | None) -> bool:
    """An expert that gets only its own tokens, for one, computes on something else than the reference's does."""
    if value is None:
        return False
    tolerance = tolerance_of(value)
    return fit_of(value.pieces, tolerance).agrees or (bool(value.sums) and fit_of(value.sums, tolerance).agrees)


def _rescaled(fit: Fit, scale: float) -> Fit:
    if fit.error in (0.0, math.inf) and fit.residual == fit.error and (fit.error or scale == 1):
        return fit
    relative = fit.scale / scale
    return Fit(math.hypot(relative - 1, fit.residual * relative), relative, fit.residual, fit.allowed)


def _with_harmless(sightings: list[Sighting]) -> list[Sighting]:
    """Mark what is wrong inside a module whose own result is right, and partial sums that are then added up."""
    marked = list(sightings)
    following: Sighting | None = None
    for index in reversed(range(len(marked))):
        each = marked[index]
        if not each.fit.agrees:
            is_added_up = each.is_partial and following is not None and _follows_a_sum(following, each)
            is_harmless = each.is_of_a_part or is_added_up or _is_put_right(index, sightings)
            marked[index] = replace(each, is_harmless=is_harmless)
        if not each.is_of_a_part:
            following = marked[index]
    return marked


def _follows_a_sum(following: Sighting, partial: Sighting) -> bool:
    """Whether the next tensor is right, or at least the same on the ranks that had the partial sums."""
    ranks = set(partial.measurement.sums[0].ranks)
    is_equal = not following.measurement.sums and any(ranks <= set(each.ranks) for each in following.measurement.pieces)
    return is_equal or not following.is_wrong


def _is_put_right(index: int, sightings: Sequence[Sighting]) -> bool:
    """Whether a module that was under way at this sighting has then computed nothing but right values."""
    seen = sightings[index]
    module = seen.module
    if seen.leaves:
        if not module:
            return False
        module = parent_of(module)
    position = index + 1
    while True:
        while position < len(sightings) and _is_within_call(sightings[position], module):
            position += 1
        results = []
        while position < len(sightings) and sightings[position].module == module and sightings[position].leaves:
            results.append(sightings[position])
            position += 1
        if results and all(each.fit.agrees for each in results):
            return True
        if not module:
            return False
        module = parent_of(module)


def _is_within_call(sighting: Sighting, module: str) -> bool:
    return is_inside(sighting.module, module) and not (sighting.module == module and sighting.leaves)


def _cause_among(sightings: Sequence[Sighting], phase: Phase) -> Cause | None:
    index = next((index for index, each in enumerate(sightings) if each.is_wrong), None)
    if index is None:
        return None
    first = sightings[index]
    if not first.leaves:  # it comes from the code between two modules, which is that of the module around them
        is_input = not any(each.leaves for each in sightings[:index]) and not first.module
        return Cause(phase, _called_parent(first.module, sightings), first.fit, first, is_input)

    # If several children have the same wrong result, as queries, keys and values do, it is their parent's.
    parent = _called_parent(first.module, sightings)
    sharing = {each.module for each in sightings if each.leaves and each.tensor == first.tensor}
    children = [module for module in sharing - {parent} if _called_parent(module, sightings) == parent]
    return Cause(phase, parent if len(children) > 1 and parent in sharing else first.module, first.fit, first)


def _called_parent(module: str, sightings: Sequence[Sighting]) -> str:
    """Return the nearest module around this one that is called, as a ModuleList is not."""
    called = {each.module for each in sightings}
    module = parent_of(module)
    while module and module not in called:
        module = parent_of(module)
    return module


def _explains(cause: Cause, backward: Sequence[Sighting], fits: Mapping[str, Fit]) -> bool:
    """Whether the gradients are wrong from this place of the backward pass on. Otherwise it is only a convention."""
    index = next(index for index, each in enumerate(backward) if each is cause.sighting)
    before = {each.module for each in backward[: index + 1] if each.leaves}
    earlier = [fit for name, fit in fits.items() if parent_of(name) in before]
    later = [fit for name, fit in fits.items() if parent_of(name) not in before]
    if all(fit.agrees for fit in later):
        return False
    return cause.fit.factor is None or not earlier or common_factor([*earlier, *later]) is None


def _is_usual(scale: float, world_size: int, tolerance: float) -> bool:
    """Whether a rank's own loss may rightly have this scale: it is averaged over some ranks later, or summed."""
    counts = [count for count in range(1, world_size + 1) if world_size % count == 0]
    return any(math.isclose(scale, usual, rel_tol=tolerance) for count in counts for usual in (count, 1 / count))
