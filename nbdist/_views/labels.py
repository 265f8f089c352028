"""The labels, such as `[0-3]`, that say whose output follows."""

from __future__ import annotations

import re

from nbdist._protocol.ranks import span
from nbdist._views.markup import tag
from nbdist._views.outlets import Bundle

_IN_COLUMNS = re.compile(r"  |\t|\[\[|^[ |+\u2500-\u257f]")  # `[[` opens a matrix, and the range draws boxes
_STYLE_OF_A_LABEL = "margin:0;background:none"


class Labels:
    """Labels lines, so that a table keeps its columns although its header has merged and its rows have not."""

    def __init__(self) -> None:
        self._widths: dict[int, int] = {}
        """For each rank whose last line may be part of a table, the width of that line's label."""

    def before(self, ranks: tuple[int, ...], line: str) -> str:
        if not ranks:
            return ""
        label = f"[{span(ranks)}] "
        is_in_columns = bool(_IN_COLUMNS.search(line))
        if is_in_columns:
            label = label.ljust(self._widths.get(ranks[0], 0))
        self._widths.update(dict.fromkeys(ranks, len(label) if is_in_columns else 0))
        return label


def takes_label_inside(data: Bundle) -> bool:
    """Whether a front end shows the display's text or HTML. Any other form needs a label that is an output itself."""
    return set(data) == {"text/plain"} or _is_shown_as_html(data)


def labelled(data: Bundle, ranks: tuple[int, ...], in_html: bool) -> Bundle:
    label = f"[{span(ranks)}] "
    lines = str(data.get("text/plain", "")).split("\n")
    forms = {**data, "text/plain": label + f"\n{' ' * len(label)}".join(lines)}
    if in_html and _is_shown_as_html(data):
        forms["text/html"] = str(tag("pre", label.rstrip(), style=_STYLE_OF_A_LABEL)) + data["text/html"]
    return forms


def _is_shown_as_html(data: Bundle) -> bool:
    """Front ends prefer HTML to other text and to images, but not to a widget or to a plotting library's own form."""
    return isinstance(data.get("text/html"), str) and all(kind.startswith(("text/", "image/")) for kind in data)
