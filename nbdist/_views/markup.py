"""Builds HTML. A string is escaped, and loses its terminal codes, unless it is `Markup`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from markupsafe import Markup, escape

from nbdist._views.screen import without_escapes

Content = str | None | Iterable["Content"]


def join(*children: Content) -> Markup:
    return Markup("".join(map(_markup, children)))


def tag(name: str, *children: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in `td.number`. Attributes that are None are left out."""
    element, *classes = name.split(".")
    named = {"class": " ".join(f"nbd-{word}" for word in classes if word) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(value)}"' for key, value in named.items() if value is not None
    )
    return Markup(f"<{element}{written}>{join(*children)}</{element}>")


def prose(text: str) -> Markup:
    """Render one of nbdist's own sentences, in which backticks mark code."""
    return join(tag("code", part) if index % 2 else part for index, part in enumerate(re.split(r"`([^`]+)`", text)))


def table(head: Iterable[Content], rows: Iterable[Content], name: str = "table") -> Markup:
    """Make a table that scrolls by itself in a narrow window. The rows are `tr` elements."""
    titles = [tag("th", title, scope="col") for title in head]
    return tag("div.scroll", tag(name, tag("thead", tag("tr", titles)) if titles else None, tag("tbody", rows)))


def panel(
    *children: Content,
    tone: str = "plain",
    styled: bool = True,
    tools: bool = False,
    kinds: Iterable[str] = (),
    **attributes: object,
) -> Markup:
    """Make the frame of a view. It includes the stylesheet, so that saved notebooks and exports keep their look."""
    classes = f"nbdist nbd-tone-{tone} tex2jax_ignore mathjax_ignore"  # or `$a$` would be typeset
    classes += "".join(f" nbd-{kind}" for kind in kinds)
    sheets = ["views.css", "tools.css"] if tools else ["views.css"]
    style = styles(*sheets) if styled else None
    return join(style, tag("div", *children, **{"class": classes}, **attributes))


def styles(*names: str) -> Markup:
    return Markup(f"<style>{''.join(map(stylesheet, names))}</style>" if names else "")


def static_file(name: str) -> str:
    return (Path(__file__).parent / "static" / name).read_text(encoding="utf-8")


@functools.cache
def stylesheet(name: str) -> str:
    bare = re.sub(r"/\*.*?\*/", "", static_file(name), flags=re.DOTALL)
    return re.sub(r"\s*([{};,])\s*", r"\1", re.sub(r"\s+", " ", bare)).replace(": ", ":")


def _markup(child: Content) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, str):
        return escape(without_escapes(child))
    return "" if child is None else join(*child)
