"""Turns a `Verification` into a Report, or refuses to if the measurements allow no verdict."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from nbdist._diagnosis.verification import fixes, placing
from nbdist._diagnosis.verification.fits import Fit, gradient_fits, wrong_among
from nbdist._diagnosis.verification.layers import finite, layers_of
from nbdist._diagnosis.verification.placing import Cause
from nbdist._errors import OptionError
from nbdist._protocol.report import Difference, Report
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Verification

_MAX_DIFFERENCES = 50


def judge_verification(verification: Verification) -> Report:
    fits = gradient_fits(verification.gradients)
    forward = placing.forward_pass(verification.activations)
    backward = placing.backward_pass(verification.activations)
    wrong = {name: fits[name] for name in wrong_among(fits)}
    if not wrong:
        if verification.unmatched:
            raise OptionError(f"{len(fits)} gradients agree, but not all could be compared. {verification.unmatched}")
        # What is off on the way to the right gradients is a convention, such as the scale of a rank's own loss.
        forward, backward = ([each for each in sightings if each.fit.agrees] for sightings in (forward, backward))
        return Report(
            "ok",
            [],
            f"the parallel step gives the gradients of one process, for all {len(fits)} parameters.",
            advice=_on_sensitivity(fits),
            pool=list(verification.remarks),
            layers=layers_of(forward, backward, fits, None),
        )

    cause = placing.find_cause(verification, forward, backward, fits)
    _require_a_fair_reference(verification, cause, fits)
    consequences = [Cause("gradient", name, fit) for name, fit in wrong.items() if name != cause.name]
    return Report(
        "differs",
        [],
        f"the parallel step differs from one process's, {_place(cause, fixes.is_everywhere(fits))}.",
        advice=[" ".join(fixes.describe(cause, verification, fits)), *verification.doubts],
        pool=[*filter(None, [verification.unmatched]), *verification.remarks],
        differences=[_difference(each) for each in [cause, *consequences][:_MAX_DIFFERENCES]],
        layers=layers_of(forward, [] if cause.phase == "forward" else backward, fits, cause),
    )


def _require_a_fair_reference(verification: Verification, cause: Cause, fits: Mapping[str, Fit]) -> None:
    """Refuse where a step that is right would differ in just this way."""
    if verification.is_derived and cause.is_input and cause.sighting and not cause.sighting.measurement.is_split:
        raise OptionError(
            "the batches could not be joined: as one process, the model did not get the inputs of all ranks. "
            "Put a rank's batch in a variable and pass it, as in step(model, batch), or give --against"
        )
    if verification.draws_outside_torch and cause.phase in ("forward", "loss"):
        raise OptionError(
            "the results differ, but the step draws from NumPy's or Python's generator, which nbdist cannot make the "
            "same for a rank and for one process. Draw those numbers before the step, as a part of the batch"
        )
    is_unreduced = cause.phase == "gradient" and fixes.lacks_only_a_reduction(verification, fits)
    if verification.own_optimizer and is_unreduced:
        raise OptionError(
            f"the gradients are right once they are reduced over the ranks, and `{verification.own_optimizer}` gets "
            "them before that. Whether its step reduces them was not checked. If it does not, that is the mistake"
        )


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


def _on_sensitivity(fits: Mapping[str, Fit]) -> list[str]:
    seen = [fit for fit in fits.values() if not fit.is_faint]
    if not seen:
        raise OptionError(
            "a rounding alone changes this step's gradients so much that nothing can be compared. "
            "Verify it in float32, or with a larger batch"
        )
    typical = statistics.median_low(fit.tolerance for fit in seen)
    scale = statistics.median_low(fit.scale_tolerance for fit in seen)
    worst = max(fit.tolerance for fit in seen)
    sentences = [
        f"An error of {_share(typical)} in a typical gradient would have shown, or one of {_share(scale)} in its "
        f"scale. In the noisiest it would take {_share(worst)}."
    ]
    faint = [name for name, fit in fits.items() if fit.is_faint]
    if faint:
        sentences.append(
            f"The gradient of {listed(faint, 3)} is zero or mostly rounding, and was held against a typical one."
        )
    return [" ".join(sentences)]


def _share(tolerance: float) -> str:
    return f"{tolerance * 100:.2g}%" if tolerance >= 1e-3 else f"{tolerance:.0e}"
