"""What bytecode tells of the loops that a frame is in."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType

import torch

from nbdist._process.local_variables import locals_of

_PARTS_OF_A_MODEL = (torch.optim.Optimizer, torch.nn.Parameter, torch.nn.Module)
_ENDS_OF_A_PATH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_PLAIN_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")


def is_over_parts_of_a_model(frame: FrameType) -> bool:
    """As in `for optimizer in optimizers`, whose turns lie within one step."""
    names = loop_variables(frame.f_code, frame.f_lasti)
    values = {name: frame.f_globals.get(name) for name in names} | locals_of(frame, names)
    return any(issubclass(type(value), _PARTS_OF_A_MODEL) for value in values.values())


def globals_carried_over(frame: FrameType) -> list[str]:
    """The globals that the rest of the code reads before it assigns them."""
    first_uses: dict[str, str] = {}
    for instruction in _from(frame.f_code, frame.f_lasti):
        for name, action, kind in _uses(instruction):
            if kind in ("NAME", "GLOBAL"):
                first_uses.setdefault(name, action)
    return [name for name, action in first_uses.items() if action == "LOAD"]


@functools.lru_cache(maxsize=64)
def assigned_in_loop(code: CodeType, head: int) -> dict[str, bool]:
    """The variables that a loop assigns, each with whether some turn may read what an earlier turn has left in it."""
    flow = _flow_of(code)
    in_loop = flow.loop_around(head)
    uses = {offset: _uses(flow.instruction_at(offset)) for offset in in_loop}
    assigned = {name for each in uses.values() for name, action, _ in each if action == "STORE"}
    return {name: _is_read_first(name, flow, flow.instruction_at(head).offset, uses) for name in assigned}


def _is_read_first(name: str, flow: _Flow, head: int, uses: Mapping[int, list[tuple[str, str, str]]]) -> bool:
    seen = {head}
    waiting = [head]
    for offset in waiting:
        action = next((action for each, action, _ in uses.get(offset, ()) if each == name), None)
        if action == "LOAD":
            return True
        if action != "STORE":
            following = {each for each in flow.successors(offset) if each in uses} - seen
            seen |= following
            waiting += following
    return False


@functools.lru_cache(maxsize=256)
def loop_variables(code: CodeType, head: int) -> tuple[str, ...]:
    """The variables of the `for` loop that begins at this offset. A `while` loop has none."""
    first, *rest = _from(code, head)
    names: list[str] = []
    if first.opname == "FOR_ITER":
        for each in itertools.takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), rest):
            names += [name for name, action, _ in _uses(each) if action == "STORE"]
    return tuple(names)


def is_returning(frame: FrameType) -> bool:
    """At a trace function's `return` event: whether the frame ends without an exception, and does not just yield."""
    return _flow_of(frame.f_code).instruction_at(frame.f_lasti).opname.startswith("RETURN")


def next_offset(frame: FrameType) -> int:
    """At a `line` event: where the line begins. For a loop on one line, Python 3.13 reports the jump to there."""
    flow = _flow_of(frame.f_code)
    instruction = flow.instruction_at(frame.f_lasti)
    if instruction.opname == "JUMP_BACKWARD" and flow.lines[instruction.argval] == flow.lines[instruction.offset]:
        return int(instruction.argval)
    return frame.f_lasti


def can_reach(code: CodeType, start: int, goal: int, head: int = 0) -> bool:
    """Whether the code can get from one offset to another, and without leaving the loop that begins at `head`."""
    flow = _flow_of(code)
    return flow.instruction_at(goal).offset in flow.reachable(start, head)


def outermost_head(code: CodeType, offset: int) -> int:
    """The offset at which the outermost loop around this one begins."""
    return min(_flow_of(code).loop_around(offset), default=offset)


def first_line(code: CodeType, offset: int, head: int = 0) -> int:
    """The line of the outermost loop around this offset, among those that begin at `head` or later."""
    flow = _flow_of(code)
    return min(filter(None, map(flow.lines.get, flow.loop_around(offset, head))), default=0)


class _Flow:
    """Which instructions can follow which, when no exception is raised."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in self._instructions]
        self.lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        self.reachable = functools.lru_cache(maxsize=64)(self._reachable)

    def instruction_at(self, offset: int) -> dis.Instruction:
        return self._instructions[self._index_of(offset)]

    def loop_around(self, start: int, head: int = 0) -> set[int]:
        """The offsets that can come after `start` and lead to it again, through none that is before `head`."""
        predecessors: dict[int, list[int]] = {}
        for offset in self.reachable(start, head):
            for following in self.successors(offset):
                predecessors.setdefault(following, []).append(offset)
        found: set[int] = set()
        waiting = [self.instruction_at(start).offset]
        while waiting:
            new = set(predecessors.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        return found

    def _index_of(self, offset: int) -> int:
        """A frame's offset may lie in an instruction's inline cache, or at its prefix."""
        index = max(0, bisect.bisect_right(self._offsets, offset) - 1)
        while self._instructions[index].opname == "EXTENDED_ARG":
            index += 1
        return index

    def _reachable(self, start: int, head: int) -> frozenset[int]:
        """The offsets that can come after `start`, through none that is before `head`."""
        found: set[int] = set()
        waiting = [start]
        while waiting:
            for offset in self.successors(waiting.pop()):
                if offset >= head and offset not in found:
                    found.add(offset)
                    waiting.append(offset)
        return frozenset(found)

    def successors(self, offset: int) -> Iterator[int]:
        index = self._index_of(offset)
        instruction = self._instructions[index]
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            yield self.instruction_at(instruction.argval).offset
        if instruction.opname not in (*_ENDS_OF_A_PATH, *_PLAIN_JUMPS) and index + 1 < len(self._offsets):
            yield self.instruction_at(self._offsets[index + 1]).offset


_flow_of = functools.lru_cache(maxsize=64)(_Flow)


def _uses(instruction: dis.Instruction) -> list[tuple[str, str, str]]:
    """Each variable that an instruction uses, with how, as in ("loss", "STORE", "FAST"). Python 3.13 joins two."""
    words = instruction.opname.split("_")
    uses = [pair for pair in itertools.pairwise(words) if pair[1] in ("NAME", "GLOBAL", "FAST", "DEREF")]
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [(name, action, kind) for name, (action, kind) in zip(names, uses, strict=False)]


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.offset >= offset and each.opname != "EXTENDED_ARG"]
