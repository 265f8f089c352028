"""Reads the real error out of one that only carries its traceback as text.

An exception's frames cannot leave its process. So DataLoader, torch.multiprocessing, torchelastic, RPC and
multiprocessing's pools each raise an error of their own, with the printed traceback in its message or in its cause.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from nbdist._process.frames import make_frame
from nbdist._protocol.facts import Failure

_HEADING = "Traceback (most recent call last):"
_FRAME = re.compile(r'( *)  File "(.+)", line (\d+)(?:, in (.+))?')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*))?")
_CHAINING = (
    "The above exception was the direct cause of the following exception:",
    "During handling of the above exception, another exception occurred:",
)
_END_OF_A_QUOTE = re.compile(r'"""|={20,}|-{20,}')


def printed_in(text: str) -> Failure | None:
    """Return the last exception whose traceback the text holds, with those that led to it."""
    failure = None
    is_chained = False
    for part in text.split(_HEADING)[1:]:
        lines = part.splitlines()[1:]
        failure = _read(lines, failure if is_chained else None)
        is_chained = any(line.strip() in _CHAINING for line in lines)
        if failure and failure.frames and failure.frames[-1].user and _ends_in_the_message(part, failure):
            break  # the user's own message quotes the next traceback
    return failure


def _ends_in_the_message(part: str, failure: Failure) -> bool:
    last_line = part.strip().splitlines()[-1].strip()
    return f"{failure.type}: {failure.message}".rstrip().endswith(last_line)


def _read(lines: Sequence[str], cause: Failure | None) -> Failure | None:
    """Read the lines below a traceback's heading. All of them may be indented alike."""
    first = _FRAME.fullmatch(lines[0]) if lines else None
    if first is None:
        return None
    indent = first[1]
    within = itertools.takewhile(lambda line: line.startswith(indent) or not line.strip(), lines)
    lines = [line.removeprefix(indent) for line in within]
    stack = list(itertools.takewhile(lambda line: line.startswith(" "), lines))
    rest = list(itertools.takewhile(_is_of_the_message, lines[len(stack) :]))
    exception = _EXCEPTION.fullmatch(rest[0]) if rest else None
    if exception is None:
        return None
    places = filter(None, map(_FRAME.fullmatch, stack))
    frames = tuple(make_frame(place[2], int(place[3]), place[4] or "") for place in places)
    message = "\n".join([exception[2] or "", *rest[1:]]).strip()
    return Failure(exception[1].rpartition(".")[2], message, frames, cause=cause)


def _is_of_the_message(line: str) -> bool:
    return line not in _CHAINING and not _END_OF_A_QUOTE.fullmatch(line)
