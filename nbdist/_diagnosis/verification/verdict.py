"""Turns a `Verification` into a Report, or refuses to if the measurements allow no verdict."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from nbdist._diagnosis.verification import fixes, placing
from nbdist._diagnosis.verification.fits import Fit, gradient_fits, wrong_among
from nbdist._diagnosis.verification.layers import finite, layers_of
from nbdist._diagnosis.verification.placing import Cause, Sighting
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Difference, Report
from nbdist._protocol.requests import Refusal
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Doubts, Verification

_MAX_DIFFERENCES = 50


def judge_verification(verification: Verification) -> Report | Refusal:
    fits = gradient_fits(verification.gradients)
    forward = placing.forward_pass(verification.activations)
    backward = placing.backward_pass(verification.activations)
    wrong = wrong_among(fits)
    if not wrong:
        return _agreement(verification, forward, backward, fits)

    cause = placing.find_cause(verification, forward, backward, fits)
    if refusal := _why_no_verdict(verification, cause, fits):
        return Refusal(refusal)
    is_general = cause.phase == "gradient" and fixes.is_everywhere(fits)  # then no one layer is the cause
    consequences = [Cause("gradient", name, fits[name]) for name in wrong if name != cause.name]
    return Report(
        "differs",
        [],
        f"the parallel step differs from one process's, {_place(cause, is_general)}.",
        advice=[" ".join(fixes.describe(cause, verification, fits)), *_caveats(verification.doubts, cause)],
        pool=[*filter(None, [verification.unmatched]), *verification.remarks],
        differences=[_difference(each) for each in [cause, *consequences][:_MAX_DIFFERENCES]],
        layers=layers_of(forward, [] if cause.phase == "forward" else backward, fits, None if is_general else cause),
    )


def _agreement(
    verification: Verification, forward: Sequence[Sighting], backward: Sequence[Sighting], fits: Mapping[str, Fit]
) -> Report | Refusal:
    if verification.unmatched:
        return Refusal(
            f"the gradients that were matched agree, but not all could be compared. {verification.unmatched}"
        )
    if all(fit.is_faint for fit in fits.values()):
        return Refusal(
            "a rounding alone changes this step's gradients so much that nothing can be compared. "
            "Verify it in float32, or with a larger batch"
        )
    # What is off on the way to the right gradients is a convention, such as the scale of a rank's own loss.
    forward = [each for each in forward if each.fit.agrees]
    backward = [each for each in backward if each.fit.agrees]
    counted = "its one parameter" if len(fits) == 1 else f"all {len(fits)} parameters that it trains"
    return Report(
        "ok",
        [],
        f"the parallel step gives the gradients of one process, for {counted}.",
        advice=[_on_sensitivity(fits), *_shared_scaling(verification.doubts)],
        pool=list(verification.remarks),
        layers=layers_of(forward, backward, fits, None),
    )


def _why_no_verdict(verification: Verification, cause: Cause, fits: Mapping[str, Fit]) -> str:
    """Give the reason if a step that is right would differ in just this way."""
    doubts = verification.doubts
    if verification.is_derived and cause.is_input and cause.sighting and not cause.sighting.measurement.is_split:
        return (
            "the batches could not be joined: as one process, the model did not get the inputs of all ranks. Pass the "
            "step a rank's batch and have it use all of that, without fixed slices. Or give a reference with --against"
        )
    if doubts.joined_along == 0 and cause.phase == "forward" and cause.name in doubts.sequence_first:
        return (
            f"the batches could not be joined: `{cause.name or 'the model'}` takes the sequence first. Give the whole "
            "batch yourself, as in --against step(model, whole_batch)"
        )
    if verification.has_strangers and cause.phase == "forward":
        return (
            f"the results differ, but so do the weights. {verification.unmatched} Build both sides from the same "
            "weights, as with one seed or one state_dict"
        )
    if cause.phase == "gradient" and fixes.is_right_on_owners(verification, fits):
        return (
            "each gradient is right on only some ranks, and no optimizer shows that just those update it. If they do, "
            "as under ZeRO, the step is right: set the other ranks' `.grad` to None, and verify again"
        )
    if doubts.draws_outside_torch and cause.phase in ("forward", "loss"):
        return (
            "the results differ, but the step draws from NumPy's or Python's generator, which nbdist cannot make the "
            "same for a rank and for one process. Draw those numbers before the step, as a part of the batch"
        )
    if doubts.own_optimizer and cause.phase == "gradient" and fixes.lacks_only_a_reduction(verification, fits):
        return (
            f"the gradients are right once they are reduced over the ranks, and `{doubts.own_optimizer}` gets them "
            "before that. Whether its step reduces them was not checked. If it does not, that is the mistake"
        )
    return ""


def _caveats(doubts: Doubts, cause: Cause) -> list[str]:
    """Say where the reference that nbdist has made would give just this difference, if it is what is wrong."""
    caveats = []
    count = doubts.scales_by
    if count and cause.fit.factor and (cause.fit.has_scale(count) or cause.fit.has_scale(1 / count)):
        caveats.append(
            f"As one process the step still scales by {count}. If that stands for the number of ranks, write "
            "`dist.get_world_size()` there, and verify again."
        )
    if doubts.split_ranks_with_own_batches and cause.phase == "forward":
        caveats.append(
            f"{sentence(name_ranks(doubts.split_ranks_with_own_batches))} share layers under tensor parallelism, but "
            "have different batches. Give them the same one, unless the plan shards their input."
        )
    elif doubts.joined_along is not None and cause.phase == "forward" and cause.name not in doubts.batch_norms:
        caveats.append(
            f"One process had the batches end to end along dimension {doubts.joined_along}. If that is no whole batch "
            "for this model, give one with --against."
        )
    heads = [name for name in doubts.counts_of_heads if placing.parent_of(name) == cause.name]
    if heads and cause.phase == "forward":
        caveats.append(
            f"One process took `{heads[0]}` for the number of all heads, and so did each rank for its own. "
            "If it already counts only a rank's own, give a reference with --against."
        )
    return caveats


def _place(cause: Cause, is_everywhere: bool) -> str:
    module = f"`{cause.name}`" if cause.name else "the model"
    if cause.is_input:
        return "first in what the model is given"
    if cause.phase == "loss":
        return "first in the loss"
    if cause.phase != "gradient":
        return f"first in the {cause.phase} pass of {module}"
    return "in the parameters' final gradients" if is_everywhere else f"in the final gradient of {module}"


def _difference(cause: Cause) -> Difference:
    error, tolerance = map(finite, cause.fit.excess)
    factor = None if cause.is_input else cause.fit.factor
    return Difference(cause.name, cause.phase, error, tolerance, factor)


def _shared_scaling(doubts: Doubts) -> list[str]:
    if not doubts.scales_sums_by:
        return []
    return [
        f"But as one process, too, the step scales the result of a collective by {doubts.scales_sums_by}. If that "
        "stands for the number of ranks, the gradients are wrong on both sides: write `dist.get_world_size()` there, "
        "and verify again."
    ]


def _on_sensitivity(fits: Mapping[str, Fit]) -> str:
    clear = [fit for fit in fits.values() if not fit.is_faint]
    typical = _share(statistics.median_low(fit.tolerance for fit in clear))
    scale = _share(statistics.median_low(fit.scale_tolerance for fit in clear))
    worst = _share(max(fit.tolerance for fit in clear))
    text = (
        f"An error of {typical} in a typical gradient would have shown, or one of {scale} in its scale. "
        f"In the noisiest it would take {worst}."
    )
    faint = [name for name, fit in fits.items() if fit.is_faint]
    if faint:
        text += f" Of {listed(faint, 3)} the gradient is zero or mostly rounding, and was held against a typical one."
    return text


def _share(tolerance: float) -> str:
    return f"{tolerance * 100:.2g}%" if tolerance >= 1e-3 else f"{tolerance:.0e}"
