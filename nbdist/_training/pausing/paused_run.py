"""The state of a paused run, which an evaluation in the pause disturbs and resuming puts back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist._training.looks import holders, reach
from nbdist._training.looks.reach import Reach
from nbdist._training.looks.snapshot import Snapshot, is_plain_array, keeping_shards
from nbdist._training.pausing.passes import Passes
from nbdist._training.values import walker

_QUASI_RANDOM = ("SobolEngine", "QMCEngine")  # torch's and SciPy's, whose state is in their attributes


class _PausedRun:
    def __init__(self, find: Callable[[], Reach], notice: Callable[[str], None]) -> None:
        self.find = find
        self._notice = notice
        self._stack = contextlib.ExitStack()
        self.passes: Passes | None = None

    def keep(self, found: Reach) -> None:
        self._stack.enter_context(keeping_shards(found.modules()))
        self._stack.callback(self._put_generators_back, Snapshot([*_generators(found), *_accumulation_counters(found)]))
        self.passes = Passes(found)

    def put_back(self) -> None:
        passes, self.passes = self.passes, None
        with self._stack:
            for text in passes.put_back() if passes else ():
                self._notice(text)

    def _put_generators_back(self, snapshot: Snapshot) -> None:
        if not snapshot.put_back():
            self._notice("A random generator has moved during the pause. It stays so, since another thread uses it.")


_paused: list[_PausedRun] = []


@contextlib.contextmanager
def kept(found: Reach, find: Callable[[], Reach], notice: Callable[[str], None]) -> Iterator[None]:
    """Keep the run's state for the length of a pause. `found` is what cells can reach, and `find` finds that anew."""
    run = _PausedRun(find, notice)
    run.keep(found)
    del found  # a cell may delete a variable to make room
    _paused.append(run)
    try:
        yield
    finally:
        _paused.pop().put_back()


@contextlib.contextmanager
def in_effect() -> Iterator[None]:
    """Put back now what resuming would, such as the random state. What the block leaves is what the run goes on with.

    This is for a save or a restore. Outside a pause it does nothing.
    """
    if not _paused:
        yield
        return
    run = _paused[-1]
    run.put_back()
    try:
        yield
    finally:
        run.keep(run.find())


@contextlib.contextmanager
def running_a_cell() -> Iterator[None]:
    """Follow what a cell of the user's does to the paused run, if there is one."""
    passes = _paused[-1].passes if _paused else None
    if passes is None:
        yield
        return
    with passes.following(), register_optimizer_step_post_hook(lambda each, *_: passes.keep_what_is_trained(each)):
        yield


def _generators(found: Reach) -> Iterator[holders.Holder]:
    """Even a loader that does not shuffle draws a seed, which would change the run's dropout."""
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
