"""Where a run is paused, and its state, which an evaluation in the pause disturbs and resuming puts back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType

import torch

from nbdist._training.looks import holders, reach
from nbdist._training.looks.reach import Reach
from nbdist._training.looks.snapshot import Snapshot, is_plain_array, keeping_shards
from nbdist._training.pausing.passes import Passes
from nbdist._training.values import walker

_QUASI_RANDOM = ("SobolEngine", "QMCEngine")  # torch's and SciPy's, whose state is in their attributes


class _KeptState:
    """The random state, the shards, and what passes change in models and loaders."""

    def __init__(self, find: Callable[[], Reach], notice: Callable[[str], None]) -> None:
        self.find = find
        self.passes: Passes | None = None
        self._notice = notice
        self._stack = contextlib.ExitStack()

    def keep(self, found: Reach) -> None:
        self._stack.enter_context(keeping_shards(found.modules()))
        generators = Snapshot([*_generators(found), *_accumulation_counters(found)])
        self._stack.callback(self._put_generators_back, generators)
        self.passes = Passes(found)

    def put_back(self) -> None:
        passes = self.passes
        self.passes = None
        with self._stack:
            if passes:
                for text in passes.put_back():
                    self._notice(text)

    def _put_generators_back(self, snapshot: Snapshot) -> None:
        if not snapshot.put_back():
            self._notice("A random generator has moved during the pause. It stays so, since another thread uses it.")


@dataclass
class _Pause:
    frame: FrameType | None = None
    state: _KeptState | None = None


_pause = _Pause()  # a cell that runs during a pause cannot be paused itself


def frame() -> FrameType | None:
    """Return the frame of the paused loop, or None if no run is paused. Any thread may call this."""
    return _pause.frame


@contextlib.contextmanager
def at(loop: FrameType) -> Iterator[None]:
    """Have the run count as paused in this frame, within the block."""
    try:
        _pause.frame = loop
        yield
    finally:
        _pause.frame = None


@contextlib.contextmanager
def kept(found: Reach, find: Callable[[], Reach], notice: Callable[[str], None]) -> Iterator[None]:
    """Keep the run's state for the length of a pause. `found` is what cells can reach, and `find` finds that anew."""
    state = _KeptState(find, notice)
    state.keep(found)
    del found  # a cell may delete a variable to make room
    _pause.state = state
    try:
        yield
    finally:
        _pause.state = None
        state.put_back()


@contextlib.contextmanager
def in_effect() -> Iterator[None]:
    """Put back now what resuming would, such as the random state. What the block leaves is what the run goes on with.

    This is for a save or a restore. Outside a pause it does nothing.
    """
    state = _pause.state
    if state is None:
        yield
        return
    state.put_back()
    try:
        yield
    finally:
        state.keep(state.find())


def running_a_cell() -> AbstractContextManager[None]:
    """Follow what a cell of the user's does to the paused run, if there is one."""
    if _pause.state and _pause.state.passes:
        return _pause.state.passes.following()
    return contextlib.nullcontext()


def _generators(found: Reach) -> Iterator[holders.Holder]:
    """Yield every random generator. Even a loader that does not shuffle draws a seed, and so changes dropout."""
    yield from holders.global_generators()
    yield from map(holders.Generator, found.of_type(reach.GENERATORS))
    for engine in found.with_base(*_QUASI_RANDOM):
        yield holders.Items(vars(engine))
        for value in vars(engine).values():
            if isinstance(value, torch.Tensor):
                yield holders.TensorValues(value)
            elif is_plain_array(value):
                yield holders.ArrayValues(value)


def _accumulation_counters(found: Reach) -> Iterator[holders.Holder]:
    """accelerate counts the batches whose gradients it has accumulated, and the gradients are put back."""
    for accelerator in found.with_base("Accelerator"):
        yield holders.Items(walker.attributes_of(accelerator), ["step"])
    for state in found.with_base("GradientState"):
        yield holders.Items(walker.attributes_of(state), ["sync_gradients"])
