"""The table of `%dist_verify` as HTML, with a bar of each layer's worst error against its tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence

from markupsafe import Markup

from nbdist._protocol.layers_text import error_text, note_of, phases_in, worst_of
from nbdist._protocol.report import Layer, LayerError
from nbdist._views.markup import join, table, tag

_DECADES_BELOW = 2
_DECADES_ABOVE = 4


def layers_html(layers: Sequence[Layer]) -> Markup:
    if not layers:
        return join()
    phases = phases_in(layers)
    head = ["", *phases, "allowed", "error against allowed", ""]
    return table(head, (_row(layer, phases) for layer in layers), "table.layers")


def _row(layer: Layer, phases: Sequence[str]) -> Markup:
    errors = {each.phase: each for each in layer.errors}
    worst = worst_of(layer)
    kind = "tr.differs" if layer.is_cause else "tr.follows" if layer.follows else "tr"
    return tag(
        kind,
        tag("th", tag("code", layer.name), scope="row"),
        (_cell(errors[phase]) if phase in errors else tag("td") for phase in phases),
        tag("td.muted", error_text(worst.tolerance)),
        tag("td", _bar(worst)),
        tag("td.mark" if layer.is_cause else "td.muted", note_of(layer)),
    )


def _cell(error: LayerError) -> Markup:
    kind = "td.over" if error.error > error.tolerance else "td"
    return tag(kind, error_text(error.error), title=f"allowed: {error_text(error.tolerance)}")


def _bar(error: LayerError) -> Markup:
    """The scale is logarithmic, and a line marks the tolerance."""
    ratio = error.error / error.tolerance if error.tolerance else 0.0
    decades = min(max(math.log10(ratio), -_DECADES_BELOW), _DECADES_ABOVE) if ratio else -_DECADES_BELOW
    width = 100 * (decades + _DECADES_BELOW) / (_DECADES_BELOW + _DECADES_ABOVE)
    return tag("div.gauge", tag("i.over" if ratio > 1 else "i", style=f"width:{width:.0f}%"))
