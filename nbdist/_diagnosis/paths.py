"""Finds where the ranks' stacks part, for rows that the user's own line does not tell apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nbdist._protocol.facts import Frame, user_frame
from nbdist._protocol.report import PATH_END, Row
from nbdist._protocol.state import State

Stack = tuple[Frame, ...]

_FIRST_FRAMES = 5
_MAX_ROWS_WITH_A_PATH = 4


def outside_torch(stack: Stack) -> Stack:
    """Drop torch's innermost frames, for which the name of the operation stands."""
    end = len(stack)
    while end and _is_torchs(stack[end - 1]):
        end -= 1
    return stack[:end]


def shared_length(stack: Stack, other: Stack) -> int:
    """Count the outer frames that two stacks have in common."""
    count = 0
    for ours, theirs in zip(stack, other, strict=False):
        if ours != theirs:
            break
        count += 1
    return count


def part_in_a_library(stack: Stack, other: Stack) -> Frame | None:
    """Return the library's frame in which two ranks took different ways, after the same way through the user's code."""
    stack = outside_torch(stack)
    other = outside_torch(other)
    shared = shared_length(stack, other)
    if not 0 < shared < min(len(stack), len(other)) or stack[shared].user or other[shared].user:
        return None
    return stack[shared]


def with_paths(rows: Sequence[Row], stacks: Sequence[Stack]) -> list[Row]:
    """Give the rows their `path`. `stacks` has the whole stack of each row."""
    # A GPU may have let a rank run on, so that its stack no longer leads to its operation.
    stacks = [
        outside_torch(stack) if user_frame(stack) == row.site else () for row, stack in zip(rows, stacks, strict=True)
    ]
    shown: list[Stack] = []
    result = []
    for index, row in enumerate(rows):
        path = _path(row, stacks[index], [*stacks[:index], *stacks[index + 1 :]])
        if path and path not in shown and len(shown) < _MAX_ROWS_WITH_A_PATH:
            shown.append(path)
            first = path[:_FIRST_FRAMES]
            last = path[_FIRST_FRAMES:][-PATH_END:]
            gap = len(path) - len(first) - len(last)
            result.append(dataclasses.replace(row, path=[*first, *last], path_gap=gap))
        else:
            result.append(row)
    return result


def _path(row: Row, stack: Stack, others: Sequence[Stack]) -> Stack:
    """Return the frames from where the stack parts from the nearest other one, or else those below the user's line."""
    if not stack:
        return ()
    shared = max((shared_length(stack, other) for other in others), default=0)
    apart = stack[shared:]
    is_in_a_library = any(not (frame.user or _is_torchs(frame)) for frame in apart)
    if apart and shared and is_in_a_library:
        return apart
    site = max(index for index, frame in enumerate(stack) if frame.user)
    if shared <= site and any(user_frame(other) == row.site for other in others):  # one helper, with other callers
        return apart
    return stack[site + 1 :] if row.state == State.WAITING else ()


def _is_torchs(frame: Frame) -> bool:
    return not frame.user and frame.file.startswith("torch/")
