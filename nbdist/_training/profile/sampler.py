"""Looks at the main thread's stack now and then, to learn which functions its time goes to."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from types import CodeType, FrameType

from nbdist._diagnosis.profile.slicing import Sample
from nbdist._process import log, stack_copies
from nbdist._process.background import BackgroundCall
from nbdist._process.frames import PACKAGE, is_user_file, make_frame, walk
from nbdist._process.threads import main_thread_id
from nbdist._protocol.phases import COMPUTING, Phase
from nbdist._protocol.profiles import Place

_SECONDS_BETWEEN_SAMPLES = (0.01, 0.03)  # at random, or they could keep time with the steps
_SHARE_SAMPLED_WHILE_COMPUTING = 0.2  # a sample takes 0.2 ms, and the marks say more of a pass than it does
_MAX_SAMPLES = 100_000
_MAX_FUNCTIONS = 4
_MAX_CALLERS = 256
_MAX_CHARACTERS_QUOTED = 100
_OF_ITERATORS = ("__next__", "__getitem__")
_GETS_A_BATCH = re.compile(r"_?(get|next|make|load|fetch|sample|read|draw)_(\w+_)?(batch|batches|data)")
_USE_A_RESULT = ("backward", "append")
_OF_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>", "<lambda>")

_Stack = Sequence[tuple[CodeType, int | None]]
"""Each frame's code and line, the outermost first."""


class Sampler:
    def __init__(self, current_phase: Callable[[], Phase]) -> None:
        self._current_phase = current_phase
        self._samples: collections.deque[Sample] = collections.deque(maxlen=_MAX_SAMPLES)
        self._loop: dict[int, CodeType] = {}
        """The functions that lead to the passes, by id, since a code object is slow to hash."""
        self._callers: dict[tuple[int, int], Place | None] = {}
        self._stopped = threading.Lock()  # a KeyboardInterrupt could leave an Event's inner lock held
        self._stopped.acquire()
        BackgroundCall(self._run, fresh_thread=True)

    def stop(self) -> None:
        if self._stopped.locked():
            self._stopped.release()

    def note_loop(self, frame: FrameType) -> None:
        """Count this frame and its callers as the training loop."""
        for each in walk(frame):
            self._loop[id(each.f_code)] = each.f_code
        self._callers.clear()

    def forget_loop(self) -> None:
        self._loop = {}
        self._callers.clear()

    def place_of_caller(self, frame: FrameType) -> Place | None:
        """Return the place of the main thread, which is in this frame. Any frames of nbdist's are left out."""
        while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        key = id(frame.f_code), frame.f_lasti
        if key not in self._callers:
            if len(self._callers) >= _MAX_CALLERS:
                self._callers.clear()
            sample = self._describe(0.0, [(each.f_code, each.f_lineno) for each in reversed(walk(frame))])
            self._callers[key] = sample.place if sample else None
        return self._callers[key]

    def take(self) -> list[Sample]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def _run(self) -> None:
        chance = random.Random()  # the module's own generator is the user's
        main = main_thread_id()
        with log.swallowing("sample the main thread"):
            while not self._stopped.acquire(timeout=chance.uniform(*_SECONDS_BETWEEN_SAMPLES)):
                if self._current_phase() in COMPUTING and chance.random() > _SHARE_SAMPLED_WHILE_COMPUTING:
                    continue
                now = time.time()
                if sample := self._describe(now, stack_copies.places_of(main)[::-1]):
                    self._samples.append(sample)

    def _describe(self, now: float, stack: _Stack) -> Sample | None:
        own = [index for index, (code, _) in enumerate(stack) if is_user_file(code.co_filename)]
        if not own:
            return None
        called = [index for index in own[1:] if id(stack[index][0]) not in self._loop]
        names = [_name_of(stack[index][0]) for index in called if stack[index][0].co_name not in _OF_COMPREHENSIONS]
        if not names:
            names = self._library_function(stack[own[-1] + 1 :])
        del names[1 : 1 - _MAX_FUNCTIONS]
        code, line = stack[own[-1]]
        place = _place(tuple(names), code.co_filename, line or 0)
        fetches_data = any(_fetches_data(stack[index][0], stack[index - 1][0]) for index in called)
        loop, line_of_the_loop = stack[max(index for index in own if index not in called)]
        return Sample(now, place, fetches_data, _discards_its_result(loop, line_of_the_loop))

    def _library_function(self, stack: _Stack) -> list[str]:
        """Name what the loop has called of a library, such as `torch.save`. A framework's loop is itself in one."""
        for code, _ in stack:
            is_a_decorator = code.co_flags & inspect.CO_NESTED or code.co_name == "__call__"
            if id(code) in self._loop or is_a_decorator:
                continue
            return [] if code.co_filename.startswith(PACKAGE) else [_name_of(code)]
        return []


def _name_of(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has no qualified name
    return name.rpartition("<locals>.")[2]


def _fetches_data(code: CodeType, caller: CodeType) -> bool:
    if code.co_name in _OF_ITERATORS or _GETS_A_BATCH.fullmatch(code.co_name):
        return True
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name not in _OF_COMPREHENSIONS
    return is_generator and not caller.co_filename.endswith("contextlib.py")


@functools.lru_cache(maxsize=1024)
def _discards_its_result(code: CodeType, line: int | None) -> bool:
    """Whether the line is a bare call, such as `log(loss)`. One that stores a value or runs backward is not."""
    offsets = {each for start, end, number in code.co_lines() if number == line for each in range(start, end)}
    instructions = [each for each in dis.get_instructions(code) if each.offset in offsets]
    keeps = any(each.opname.startswith("STORE_") or each.argval in _USE_A_RESULT for each in instructions)
    return not keeps and any(each.opname == "POP_TOP" for each in instructions)


@functools.lru_cache(maxsize=1024)
def _place(functions: tuple[str, ...], file: str, line: int) -> Place:
    frame = make_frame(file, line, "")
    return Place(functions, frame.place, frame.source if len(frame.source) <= _MAX_CHARACTERS_QUOTED else "")
