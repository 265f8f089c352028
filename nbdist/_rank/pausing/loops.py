"""What bytecode tells of the loop that a frame is about to go round again."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType, FrameType

import torch

from nbdist._guard.local_variables import locals_of

_PARTS_OF_A_MODEL = (torch.optim.Optimizer, torch.nn.Parameter, torch.nn.Module)


def is_over_parts_of_a_model(frame: FrameType) -> bool:
    """As in `for optimizer in optimizers`, whose turns lie within one step."""
    names = _loop_variables(frame.f_code, frame.f_lasti)
    values = {name: frame.f_globals.get(name) for name in names} | locals_of(frame, names)
    return any(issubclass(type(value), _PARTS_OF_A_MODEL) for value in values.values())


def globals_carried_over(frame: FrameType) -> list[str]:
    """The globals that the rest of the code reads before it assigns them."""
    first_use: dict[str, str] = {}
    for instruction in _from(frame.f_code, frame.f_lasti):
        action, _, kind = instruction.opname.partition("_")
        if kind in ("NAME", "GLOBAL"):
            first_use.setdefault(instruction.argval, action)
    return [name for name, action in first_use.items() if action == "LOAD"]


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, offset: int) -> tuple[str, ...]:
    first, *rest = _from(code, offset)
    names: list[str] = []
    if first.opname == "FOR_ITER":
        for each in itertools.takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), rest):
            stored = each.argval if isinstance(each.argval, tuple) else [each.argval]  # Python 3.13 joins two
            names += stored[: each.opname.count("STORE")]
    return tuple(names)


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.offset >= offset and each.opname != "EXTENDED_ARG"]
