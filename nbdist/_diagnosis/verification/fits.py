"""How well the ranks' pieces of a tensor fit the reference's, given how far rounding alone moves it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from nbdist._protocol.verification import Gradient, Measurement, Overlap

_NOISES = 4.0
_EPSILONS = 2.0
# Rounding errors have no common direction, so far less of them shows in a tensor's scale than in its elements.
_SHARE_FOR_THE_SCALE = 0.4
_NEGLIGIBLE = 1e-6
_FAINT = 0.125


@dataclass(frozen=True)
class Fit:
    """Errors are norms, relative to the reference's norm."""

    error: float
    scale: float
    """The factor that takes the reference nearest to the pieces."""
    residual: float
    """The error that is left once the pieces are divided by that."""
    tolerance: float
    is_faint: bool = False
    """The reference is mostly rounding, or zero. The errors are then relative to a typical gradient's norm."""

    @property
    def scale_tolerance(self) -> float:
        return self.tolerance * _SHARE_FOR_THE_SCALE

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


def fit_of(overlaps: Iterable[Overlap], tolerance: float) -> Fit:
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


def tolerance_of(measurement: Measurement, least_noise: float = 0.0) -> float:
    return max(_NOISES * max(measurement.noise, least_noise), _EPSILONS * measurement.epsilon)


def gradient_fits(gradients: Sequence[Gradient]) -> dict[str, Fit]:
    """A small tensor's own noise may be low by chance, so none counts as less than the typical one."""
    measurements = {each.name: each.measurement for each in gradients}
    clear = {name: each for name, each in measurements.items() if each.noise < _FAINT and _norm(each)}
    typical_noise = statistics.median_low([each.noise for each in clear.values()] or [0.0])
    typical_norm = statistics.median_low([_norm(each) for each in clear.values()] or [0.0])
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


def _faint_fit(measurement: Measurement, typical_noise: float, typical_norm: float) -> Fit:
    """The gradient of a bias before a softmax or a batch norm, for one, is zero but for rounding."""
    own_norm = _norm(measurement)
    norm = max(own_norm, typical_norm)
    distance = math.sqrt(sum(piece.distance for piece in measurement.pieces))
    if not norm:
        return Fit(math.inf if distance else 0.0, 1.0, 0.0, 0.0, is_faint=True)
    own_noise = measurement.noise * own_norm / norm if own_norm else 0.0
    tolerance = tolerance_of(replace(measurement, noise=own_noise), typical_noise)
    return Fit(distance / norm, 1.0, distance / norm, tolerance, is_faint=True)


def _norm(measurement: Measurement) -> float:
    return math.sqrt(sum(piece.reference for piece in measurement.pieces))
