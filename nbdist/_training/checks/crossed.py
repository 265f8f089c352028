"""Records what each of the user's collectives is about, so that two which have paired up by mistake can be found."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from types import FrameType

from nbdist._guard.records import Record
from nbdist._process.frames import is_user_file, make_frame
from nbdist._protocol.observations import Call, Collective, Collectives, Fact
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.statements import statement_at

_COMPARED = frozenset(("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter"))
_MAX_COLLECTIVES_OF_A_LINE = 24
_MAX_COLLECTIVES = 256
_MAX_FRAMES = 3


class CrossedCheck(Check):
    code = "crossed"

    def __init__(self, cell: Cell) -> None:
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._seen: list[Collective] = []
        cell.keep(events.operation.subscribe(self._note_operation, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        if len(self._seen) > 1:
            yield Collectives(tuple(self._seen))

    def _note_operation(self, record: Record, caller: FrameType | None, arguments: object) -> None:
        if record.issuer or record.name not in _COMPARED or len(self._seen) >= _MAX_COLLECTIVES:
            return
        line = record.line_id
        count = self._counts[line]
        if count >= _MAX_COLLECTIVES_OF_A_LINE:
            return
        self._counts[line] = count + 1
        calls = _users_calls(caller)
        if calls and len(record.channel.members) > 1:
            self._seen.append(Collective(record.channel.name, record.seq, record.name, record.root, calls))


def _users_calls(frame: FrameType | None) -> tuple[Call, ...]:
    """Describe the user's innermost statements on the stack."""
    calls: list[Call] = []
    while frame is not None and len(calls) < _MAX_FRAMES:
        code = frame.f_code
        statement = statement_at(code, frame.f_lineno) if is_user_file(code.co_filename) else None
        if statement is not None:
            place = make_frame(code.co_filename, frame.f_lineno, "").place
            calls.append(Call(statement.text, statement.loop.keys_in(frame), place, statement.branches))
        frame = frame.f_back
    return tuple(calls)
