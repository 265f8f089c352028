"""How well the ranks' pieces of a tensor fit the reference's, given how far rounding alone moves it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbdist._protocol.verification import Gradient, Measurement, Noise, Overlap

_NOISES = 4.0
_EPSILONS = 2.0
_SHARE_FOR_THE_SCALE = 0.4
_SCALE_OF_ROUNDINGS = 0.02  # a few roundings of bfloat16, as in a loss's divisor and a clipping's factor
_NEGLIGIBLE = 1e-6


class Tolerance(NamedTuple):
    distance: float
    scale_noise: float = 0.0


@dataclass(frozen=True)
class Fit:
    """Errors are norms, relative to the reference's norm."""

    error: float
    scale: float
    """The factor that takes the reference nearest to the pieces."""
    residual: float
    """The error that is left once the pieces are divided by that."""
    allowed: Tolerance
    is_faint: bool = False
    """The reference is mostly rounding, or zero. The errors are then relative to a typical gradient's norm."""

    @property
    def tolerance(self) -> float:
        return self.allowed.distance

    @property
    def scale_tolerance(self) -> float:
        """Rounding errors have no common direction, so far less of them shows in a scale than in the elements.

        That finds a factor of 1.05 even in a network of ReLUs in bfloat16, whose elements rounding moves by more.
        """
        by_the_elements = min(_SHARE_FOR_THE_SCALE * self.tolerance, max(_SCALE_OF_ROUNDINGS, 2 * self.residual))
        return max(_NOISES * self.allowed.scale_noise, by_the_elements)

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance and self.has_scale(1.0)

    @property
    def factor(self) -> float | None:
        """The scale, if that explains all of the difference."""
        return self.scale if self.residual <= self.tolerance and not self.is_faint else None

    @property
    def excess(self) -> tuple[float, float]:
        """The error and the tolerance by which to show the fit: those of the scale, if only that is off."""
        if self.error <= self.tolerance and not self.agrees:
            return abs(self.scale - 1), self.scale_tolerance
        return self.error, self.tolerance

    def has_scale(self, scale: float) -> bool:
        return abs(self.scale - scale) <= self.scale_tolerance * abs(scale) or self.tolerance == math.inf


def fit_of(overlaps: Iterable[Overlap], tolerance: Tolerance) -> Fit:
    overlaps = list(overlaps)
    reference = sum(each.reference for each in overlaps)
    along = sum(each.along for each in overlaps)
    distance = sum(each.distance for each in overlaps)
    if not distance:
        return Fit(0.0, 1.0, 0.0, tolerance)
    if not reference or distance == math.inf:
        return Fit(math.inf, 1.0, math.inf, tolerance)
    scale = 1 + along / reference
    across = math.sqrt(max(distance - along * along / reference, 0.0) / reference)
    is_zero = abs(scale) < _NEGLIGIBLE and across < _NEGLIGIBLE
    residual = 0.0 if is_zero else across / max(abs(scale), _NEGLIGIBLE)
    return Fit(math.sqrt(distance / reference), 0.0 if is_zero else scale, residual, tolerance)


def tolerance_of(measurement: Measurement, least_noise: float = 0.0) -> Tolerance:
    noise = measurement.noise
    return Tolerance(max(_NOISES * max(noise.distance, least_noise), _EPSILONS * measurement.epsilon), noise.scale)


def gradient_fits(gradients: Sequence[Gradient]) -> dict[str, Fit]:
    """A small tensor's own noise may be low by chance, so none counts as less than the typical one."""
    measurements = {each.name: each.measurement for each in gradients}
    largest = max(map(_norm, measurements.values()), default=0.0)
    clear = {name: each for name, each in measurements.items() if not _is_faint(each, largest)}
    typical_noise = statistics.median_low([each.noise.distance for each in clear.values()] or [0.0])
    typical_norm = statistics.median_low([_norm(each) for each in clear.values()] or [largest])
    fits = {}
    for name, each in measurements.items():
        if name in clear:
            fits[name] = fit_of(each.pieces, tolerance_of(each, typical_noise))
        else:
            fits[name] = _faint_fit(each, typical_noise, typical_norm)
    return fits


def wrong_among(fits: Mapping[str, Fit]) -> list[str]:
    """Name the gradients that differ. Faint ones say little about a cause, so they are named only if no others do."""
    wrong = [name for name, fit in fits.items() if not fit.agrees]
    return [name for name in wrong if not fits[name].is_faint] or wrong


def _is_faint(measurement: Measurement, largest_norm: float) -> bool:
    """The gradient of a bias before a softmax or a batch norm, for one, is zero but for rounding."""
    norm = _norm(measurement)
    is_tiny = norm < 0.01 * largest_norm
    return not norm or measurement.noise.distance > (0.1 if is_tiny else 0.5)


def _faint_fit(measurement: Measurement, typical_noise: float, typical_norm: float) -> Fit:
    own_norm = _norm(measurement)
    norm = max(own_norm, typical_norm)
    distance = math.sqrt(sum(piece.distance for piece in measurement.pieces))
    error = distance / norm if norm else math.inf
    noise = Noise(measurement.noise.distance * own_norm / norm if own_norm else 0.0)
    tolerance = tolerance_of(replace(measurement, noise=noise), typical_noise)
    return Fit(error if distance else 0.0, 1.0, error, tolerance, is_faint=True)


def _norm(measurement: Measurement) -> float:
    return math.sqrt(sum(piece.reference for piece in measurement.pieces))
