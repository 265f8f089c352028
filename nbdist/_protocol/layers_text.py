"""The table of `%dist_verify` as cells of text."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist._protocol.report import Layer, LayerError

PHASES = ("forward", "backward", "gradient")
CAUSE = "◀ cause"
FOLLOWS = "follows from it"

_NOT_FINITE = 1e30
_NOISE_OF_MEASURING = 1e-15


def phases_in(layers: Sequence[Layer]) -> list[str]:
    return [phase for phase in PHASES if any(each.phase == phase for layer in layers for each in layer.errors)]


def worst_of(layer: Layer) -> LayerError:
    """Return the error that takes the most of its tolerance."""
    return max(layer.errors, key=lambda each: each.error / each.tolerance if each.tolerance else each.error)


def error_text(error: float) -> str:
    if error >= _NOT_FINITE:
        return "inf"
    if error < _NOISE_OF_MEASURING:
        return "0"
    return f"{error:.2g}" if error >= 1e-3 else f"{error:.0e}"


def note_of(layer: Layer) -> str:
    if layer.is_cause:
        return CAUSE
    if layer.follows:
        return FOLLOWS
    worst = worst_of(layer)
    return "differs" if worst.error > worst.tolerance else ""


def layer_cells(layers: Sequence[Layer]) -> list[Sequence[str]]:
    phases = phases_in(layers)
    lines: list[Sequence[str]] = [("", *phases, "allowed", "")]
    for layer in layers:
        errors = {each.phase: error_text(each.error) for each in layer.errors}
        cells = [errors.get(phase, "") for phase in phases]
        lines.append((layer.name, *cells, error_text(worst_of(layer).tolerance), note_of(layer)))
    return lines
