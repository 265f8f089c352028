"""Says what the values show about the cause of a difference, and how to mend it."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

from nbdist._diagnosis.verification.fits import Fit, Tolerance, fit_of, wrong_among
from nbdist._diagnosis.verification.placing import Cause, Sighting, common_factor
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Gradient, Measurement, Overlap, Verification

_RANKS_LISTED = 4
_NEARLY_ALL = 0.99


def describe(cause: Cause, verification: Verification, fits: Mapping[str, Fit]) -> list[str]:
    if cause.sighting is None:
        return _of_gradients(verification, fits)
    if cause.phase == "loss":
        return _of_the_loss(cause, cause.sighting, verification)
    return _of_a_module(cause, cause.sighting, verification)


def lacks_only_a_reduction(verification: Verification, fits: Mapping[str, Fit]) -> bool:
    """Whether each wrong gradient is right once it is summed or averaged over the ranks."""
    wrong = _wrong_gradients(verification, fits)
    return all(_missing_reduction(each.measurement, fits[each.name].allowed) for each in wrong)


def is_everywhere(fits: Mapping[str, Fit]) -> bool:
    """Whether all gradients are wrong. A factor near 1 is beyond doubt only in some, and fits the others too."""
    clear = [fit for fit in fits.values() if not fit.is_faint]
    return len(clear) > 1 and (
        not any(fit.agrees for fit in clear)
        or (common_factor(clear) is not None and not all(fit.agrees for fit in clear))
    )


def is_right_on_owners(verification: Verification, fits: Mapping[str, Fit]) -> bool:
    """Whether each wrong gradient is right on some rank, and not all on the same one, as under ZeRO."""
    owners = {_right_ranks(each.measurement, fits[each.name]) for each in _wrong_gradients(verification, fits)}
    return len(owners) > 1 and () not in owners


def _right_ranks(measurement: Measurement, fit: Fit) -> tuple[int, ...]:
    """Return the ranks that have the right values, where others have wrong ones for the same part."""
    pieces = measurement.pieces if measurement.sums else ()
    return tuple(rank for piece in pieces if fit_of([piece], fit.allowed).agrees for rank in piece.ranks)


def _wrong_gradients(verification: Verification, fits: Mapping[str, Fit]) -> list[Gradient]:
    names = set(wrong_among(fits))
    return [each for each in verification.gradients if each.name in names]


def _of_a_module(cause: Cause, sighting: Sighting, verification: Verification) -> list[str]:
    measurement = sighting.measurement
    if cause.is_input and sighting.fit.agrees:
        return [
            f"Together the ranks take only {measurement.coverage:.0%} of the reference's input. Check how it is split."
        ]
    if cause.is_input:
        return [
            "What the ranks give the model is no part of what one process gives it. Check how the batch is prepared."
        ]

    is_forward = cause.phase == "forward"
    if sighting.leaves:
        subject = "Its output" if is_forward else "The gradient of its input"
    else:
        subject = (
            f"What it gives `{sighting.module}`" if is_forward else f"The gradient that it gives `{sighting.module}`"
        )
    reduction = _missing_reduction(measurement, sighting.fit.allowed, sighting.scale)
    if reduction:
        verb, ranks = reduction
        what = "a partial sum" if verb == "summed" else "only its own"
        return [f"{subject} is right only when {verb} over {ranks}. Each rank holds {what}, so all_reduce it."]
    if sighting.fit.error == math.inf:
        return [f"{subject} has NaN or inf on {_ranks_off(measurement, sighting.fit.allowed)}, and not in one process."]
    if sighting.fit.factor is not None:
        factor = sighting.fit.factor
        return [
            f"{subject} is {_times(factor, sighting.fit)} one process's.",
            *_of_a_factor(factor, sighting.fit, verification),
        ]
    if _is_shifted(measurement.sums or measurement.pieces):
        if measurement.sums:
            return [
                f"{subject} is right when summed over {name_ranks(measurement.sums[0].ranks)}, but for the same "
                "vector in every row. So it needs an all_reduce, and its bias belongs after that, and only once."
            ]
        return [
            f"{subject} is off by the same vector in every row. A bias belongs after the all_reduce, and only once."
        ]
    given = "inputs" if is_forward else "output's gradient"
    ranks = _ranks_off(measurement, sighting.fit.allowed, sighting.scale)
    sentences = [f"{subject} is off by {_share(sighting.fit.error)} on {ranks}"]
    sentences[0] += f", from the right {given}." if sighting.leaves else ", and all that came before is right."
    if is_forward and cause.name in verification.doubts.batch_norms:
        sentences.append("BatchNorm sees only a rank's own share of the batch. SyncBatchNorm sees all of it.")
    return sentences


def _of_the_loss(cause: Cause, sighting: Sighting, verification: Verification) -> list[str]:
    if cause.fit.factor is not None and sighting.fit.agrees:
        factor = cause.fit.factor
        sentences = [f"The model's outputs are right, and every gradient is {_times(factor, cause.fit)} one process's."]
        return sentences + (_of_a_factor(factor, cause.fit, verification) or ["Check how the loss is scaled."])
    weights = _factors_by_rank(sighting.measurement, sighting.fit.allowed)
    if weights:
        mean = sum(factor for _, factor in weights) / len(weights)
        return [
            f"The model's outputs are right, but the loss weighs their parts unequally: "
            f"{_by_rank([(ranks, factor / mean) for ranks, factor in weights])}.",
            "That is a mean of unequal means. Divide a sum by the number of all tokens or samples, on all ranks and in "
            "all micro-batches.",
        ]
    if reduction := _missing_reduction(sighting.measurement, sighting.fit.allowed):
        return [f"The gradient of the model's output is right only when {reduction[0]} over {reduction[1]}."]
    return [
        f"The model's outputs are right, and their gradient is off by {_share(sighting.fit.residual)}, "
        "whatever its scale. So the ranks' losses do not add up to that of one process. Check the targets, and any "
        "term that needs the whole batch or the whole vocabulary."
    ]


def _of_gradients(verification: Verification, fits: Mapping[str, Fit]) -> list[str]:
    wrong = _wrong_gradients(verification, fits)
    first = wrong[0].measurement
    fit = fits[wrong[0].name]
    if is_everywhere(fits):
        subject = "Every gradient is"
    elif len(wrong) == 1:
        subject = f"The gradient of `{wrong[0].name}` is"
    else:
        subject = f"The gradients of {listed((each.name for each in wrong), 4)} are"

    if reduction := _missing_reduction(first, fit.allowed):
        verb, ranks = reduction
        return [
            f"{subject} right only when {verb} over {ranks}. That all_reduce is missing, or has not been waited for."
        ]
    if fit.error == math.inf:
        return [f"{subject} NaN or inf on {_ranks_off(first, fit.allowed)}, and not in one process."]
    factor = common_factor([fits[each.name] for each in wrong])
    if factor == 0:
        return [f"{subject} missing or zero on the ranks, and not in one process."]
    if factor is not None:
        return [f"{subject} {_times(factor, fit)} one process's.", *_of_a_factor(factor, fit, verification)]
    right = _right_ranks(first, fit)
    if right and all(_right_ranks(each.measurement, fits[each.name]) == right for each in wrong):
        return [f"{subject} right only on {name_ranks(right)}. Only all_reduce gives every rank the result."]
    factors = _factors_of_ranks(wrong, fit.allowed)
    if len(factors) > 1:
        return [
            f"{subject} scaled by each rank in its own way: {_by_rank(factors)}.",
            "That is what clipping by a rank's own norm does. Add up the squared norms of all ranks first.",
        ]
    extent = f"off by {_share(fit.error)} on {_ranks_off(first, fit.allowed)}"
    if len(wrong) == 1:
        return [f"{subject} {extent}, and by no constant factor."]
    # The others may be off by more or less, and on other ranks.
    return [f"{subject} wrong, and by no constant factor. That of `{wrong[0].name}` is {extent}."]


def _of_a_factor(factor: float, fit: Fit, verification: Verification) -> list[str]:
    def is_about(number: float) -> bool:
        return math.isclose(factor, number, rel_tol=fit.scale_tolerance)

    sentences = []
    micro_batches = max((each.micro_batches for each in verification.activations), default=1)
    if micro_batches > 1 and is_about(micro_batches):
        sentences.append(f"There are {micro_batches} micro-batches: divide each one's loss by that.")
    for count in range(2, verification.world_size + 1):
        if verification.world_size % count:
            continue
        if is_about(count) and sentences:
            sentences.append(f"Or a sum over {count} ranks is never divided by {count}.")
        elif is_about(count):
            sentences.append(f"So a sum over {count} ranks is never divided by {count}, or is taken twice.")
        elif is_about(1 / count):
            sentences.append(f"So a sum over {count} ranks is missing, or it is divided by {count} once too often.")
            if verification.gathers:
                sentences.append("`dist.all_gather`, for one, passes no gradient back to the other ranks.")
    return sentences


def _missing_reduction(measurement: Measurement, tolerance: Tolerance, scale: float = 1.0) -> tuple[str, str] | None:
    """Return "summed" or "averaged" if that would put the ranks' unequal values right, and over which ranks."""
    groups = [each for each in measurement.sums if each.terms > 1]
    if not groups:
        return None
    summed = fit_of(groups, tolerance)
    ranks = name_ranks(groups[0].ranks) + (
        " and in each group like it" if len({each.ranks for each in groups}) > 1 else ""
    )
    if summed.factor is not None and summed.has_scale(scale):
        return "summed", ranks
    if summed.factor is not None and summed.has_scale(scale * groups[0].terms):
        return "averaged", ranks
    return None


def _is_shifted(overlaps: Sequence[Overlap]) -> bool:
    return sum(each.shift for each in overlaps) > _NEARLY_ALL * sum(each.distance for each in overlaps)


def _factors_by_rank(measurement: Measurement, tolerance: Tolerance) -> list[tuple[Sequence[int], float]]:
    """Return each piece's own factor, or nothing unless each of them has one."""
    factors = [(piece.ranks, fit_of([piece], tolerance).factor) for piece in measurement.pieces if piece.reference]
    if any(factor is None for _, factor in factors):
        return []
    return [(ranks, factor) for ranks, factor in factors if factor is not None]


def _factors_of_ranks(gradients: Sequence[Gradient], tolerance: Tolerance) -> list[tuple[Sequence[int], float]]:
    """Return one factor for all that each rank holds of the gradients, or nothing unless each rank has one."""
    held = collections.defaultdict(list)
    for gradient in gradients:
        for piece in gradient.measurement.pieces:
            held[piece.ranks].append(piece)
    factors = [(ranks, fit_of(pieces, tolerance).factor) for ranks, pieces in sorted(held.items())]
    if any(factor is None for _, factor in factors):
        return []
    return [(ranks, factor) for ranks, factor in factors if factor is not None]


def _by_rank(factors: Sequence[tuple[Sequence[int], float]]) -> str:
    shown = [f"{factor:.3g} on {name_ranks(ranks)}" for ranks, factor in factors[:_RANKS_LISTED]]
    return ", ".join(shown) + (", …" if len(factors) > _RANKS_LISTED else "")


def _ranks_off(measurement: Measurement, tolerance: Tolerance, scale: float = 1.0) -> str:
    fits = [(piece.ranks, fit_of([piece], tolerance)) for piece in measurement.pieces]
    off = [rank for ranks, fit in fits if fit.factor is None or not fit.has_scale(scale) for rank in ranks]
    return name_ranks(off or [rank for ranks, _ in fits for rank in ranks])


def _times(factor: float, fit: Fit) -> str:
    """Write the factor with enough digits to tell it from 1."""
    digits = max(3, 2 - math.floor(math.log10(max(abs(factor - 1), fit.scale_tolerance, 1e-12))) - 1)
    return f"{factor:.{digits}g} times"


def _share(error: float) -> str:
    if error >= 1:
        return f"{error:.2g} times its norm"
    return f"{error * 100:.2g}%" if error >= 1e-4 else f"{error:.0e} of its norm"
