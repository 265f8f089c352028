"""Tells from a function's bytecode which method one of its instructions calls."""

from __future__ import annotations

import dis
import functools
from collections.abc import Mapping
from types import CodeType

_LOADS_AN_ATTRIBUTE = ("LOAD_METHOD", "LOAD_ATTR")
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


@functools.lru_cache(maxsize=256)
def method_calls(code: CodeType, names: tuple[str, ...]) -> Mapping[int, str]:
    """Return the name of the method for the offset of each instruction that calls one of these, as in `x.name(…)`.

    The source would be easier to read, but a script's file may have been edited since it started.
    """
    if set(names).isdisjoint(code.co_names):
        return {}
    instructions = list(dis.get_instructions(code))
    calls = {}
    for index, instruction in enumerate(instructions):
        if instruction.opname in _LOADS_AN_ATTRIBUTE and instruction.argval in names:
            for offset in _offsets_of_the_call(instructions, index):
                calls[offset] = instruction.argval
    return calls


def _offsets_of_the_call(instructions: list[dis.Instruction], load: int) -> list[int]:
    """Follow the attribute that is loaded at this index, and return the offsets of its call if it is called."""
    above = _stack_effect(instructions[load])  # how many values lie above the attribute's place
    index = load + 1
    following = instructions[index]
    if following.opname in _LOADS_AN_ATTRIBUTE or (not above and _stack_effect(following) <= 0):
        return []  # it is used as a value, as in `torch.cuda.synchronize()`
    while index < len(instructions):
        instruction = instructions[index]
        if instruction.opname in _RETURNS:
            return []
        if instruction.opname == "JUMP_FORWARD":  # past the other branch of a conditional expression
            index = [each.offset for each in instructions].index(instruction.argval)
            continue
        above += _stack_effect(instruction)
        if instruction.opname in _CALLS and above <= 0:
            if above < 0 and instruction.opname != "CALL_FUNCTION_EX":  # that one may take a NULL from below
                return []  # it is an argument of that call
            before = instructions[index - 1]  # on Python 3.11, PRECALL may make the call itself
            return [before.offset, instruction.offset] if before.opname == "PRECALL" else [instruction.offset]
        if above < 0:
            return []
        index += 1
    return []


def _stack_effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
