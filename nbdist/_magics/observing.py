"""The options by which a cell or a script is watched and checked."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from nbdist._client.expressions import ignored, watched
from nbdist._magics.parsing import option

OPTIONS = (
    option("--watch", action="append", default=[], metavar="EXPR", help="plot this value by rank; may be repeated"),
    option("--check", action="store_true", help="end at the first NaN or divergence, and name its origin"),
    option("--ignore", action="append", default=[], metavar="CODE", help="leave out this warning; may be repeated"),
)


def fields(arguments: Namespace, always_ignored: Sequence[str]) -> dict[str, Any]:
    """The fields of `Code` that these options set."""
    ignore = ignored([*arguments.ignore, *always_ignored])
    return {"watch": watched(arguments.watch), "check": arguments.check, "ignore": ignore}
