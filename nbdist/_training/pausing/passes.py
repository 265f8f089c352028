"""Notes what forward passes and passes over data change during a pause, so that resuming can put just that back.

Such a change, as to BatchNorm's statistics or a sampler's epoch, is a side effect of an evaluation. What a cell changes
by other means, such as a learning rate or a loaded checkpoint, is meant, and stays.

To tell the two apart, a model or loader is compared before and after each call or batch, with copies of its smallest
tensors up to the limits below. If a pass changes a tensor beyond those, resuming says so, unless it was written
through `.data`. It also says if something stays changed because another thread of the user's can reach it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from nbdist._process.events import Subscription
from nbdist._torch import loaders
from nbdist._torch.compiler import run_eagerly, untraced
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.modules import own_buffers, own_parameters
from nbdist._torch.tensors import version_of
from nbdist._training import events
from nbdist._training.looks import holders, look, snapshot
from nbdist._training.looks.reach import CONTAINERS, Reach
from nbdist._training.looks.snapshot import Change, Snapshot
from nbdist._training.values.kinds import is_the_users
from nbdist._training.values.tensors import parameters_of

# Tensors are copied, and compared before and after each pass, since no version counter sees a kernel or `.data` write.
_MAX_BUFFER_BYTES = 256 << 20
_MAX_OTHER_BYTES = 16 << 20  # parameters and a data set's tensors, which a pass seldom changes


class _Baseline(NamedTuple):
    """The state of a model or loader, and of all that it holds, before a pass."""

    snapshot: Snapshot
    uncopied: list[torch.Tensor]
    """The tensors that are too large to copy."""


class Passes:
    def __init__(self, run: Reach) -> None:
        """`run` has what existed when the pause began. A model that a cell makes later is that cell's own."""
        self._has_missed_a_tensor = False
        kinds = {id(type(each)): type(each) for each in run.objects.values()}
        data_kinds = {key for key, kind in kinds.items() if _is_data(kind)}
        iterables = [each for each in run.objects.values() if id(type(each)) in data_kinds]
        self._iterable_classes = {_class_with_iter(type(each)) for each in iterables} | {DataLoader}
        self._known = weakref.WeakValueDictionary[int, Any]()
        for each in (*run.modules(), *iterables):
            with contextlib.suppress(TypeError):  # it has __slots__
                self._known[id(each)] = each
        self._baselines: dict[int, _Baseline] = {}
        self._changes: dict[tuple[int, type, object], Change] = {}
        self._thread = (os.getpid(), threading.get_ident())
        self._is_in_a_pass = False
        self._is_over = False
        self._calls: Subscription | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the passes of one cell. At other times the classes are as they were, so that they can be pickled."""
        run_eagerly(Passes.run_pass)  # as a decorator, it would keep a rank from starting if torch moved its names
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_cell)
            self._calls = stack.enter_context(events.module_call.intercept(self._before_call))
            stack.enter_context(events.update_ends.intercept(self._keep_what_is_trained))
            for kind in self._iterable_classes:
                stack.enter_context(loaders.wrapping_iter(kind, self._following_iter))
            yield

    def _end_cell(self) -> None:
        self._baselines.clear()
        self._calls = None
        self._is_in_a_pass = False  # the stop button may have kept a pass from ending

    def _keep_what_is_trained(self, optimizer: torch.optim.Optimizer) -> None:
        """Forget the changes of a model that a cell trains. It keeps its new statistics, along with its new weights."""
        parameters = set(map(id, parameters_of(optimizer)))
        for baseline in self._baselines.values():
            modules = baseline.snapshot.modules
            if any(id(each) in parameters for module in modules for each in own_parameters(module).values()):
                trained = {id(holder.owner) for holder, _ in baseline.snapshot.states}
                self._changes = {key: change for key, change in self._changes.items() if key[0] not in trained}

    def put_back(self) -> list[str]:
        """Undo the changes, but for those that a cell has overwritten since. Return what to tell the user."""
        self._is_over = True
        standing = [change for change in self._changes.values() if _still_stands(change)]
        changes = snapshot.this_threads(standing, [each for each in self._known.values() if _is_module(each)])
        self._changes.clear()
        for change in changes:
            change.holder.write(change.key, change.old)
        notices = []
        if any(isinstance(change.holder, holders.TensorValues) for change in changes):
            notices.append("What an evaluation had changed in tensors, such as BatchNorm's statistics, was put back.")
        if self._has_missed_a_tensor:
            notices.append("An evaluation during the pause has changed a tensor that is too large to put back.")
        if len(changes) < len(standing):
            notices.append("A model or loader has changed during the pause. It stays so, since another thread uses it.")
        return notices

    def _before_call(self, module: torch.nn.Module, *_: object) -> Callable[[object], None] | None:
        calls = self._calls
        if calls is None or not self.follows(module):
            return None
        baseline, versions = self._before(module)
        self._is_in_a_pass = True
        calls.cancel()  # so that the inner modules cost nothing, and compile as usual

        def after_call(output: object) -> None:
            self._is_in_a_pass = False
            calls.renew()
            self._after(module, baseline, versions)

        return after_call

    def _following_iter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def iterate(data: Any) -> Any:
            if torch.compiler.is_compiling() or not self.follows(data):
                return original(data)
            return _FollowedIterator(self, data, self.run_pass(data, functools.partial(original, data)))

        return iterate

    @untraced
    def follows(self, root: object) -> bool:
        """Whether to follow a pass over this. A new DataLoader counts, since it may be over the run's data set."""
        if self._is_in_a_pass or self._is_over or self._thread != (os.getpid(), threading.get_ident()):
            return False
        if look.is_looking() or is_capturing():
            return False
        return self._known.get(id(root)) is root or issubclass(type(root), DataLoader)

    def run_pass(self, root: object, work: Callable[[], Any]) -> Any:
        baseline, versions = self._before(root)
        try:
            self._is_in_a_pass = True
            return work()
        finally:
            self._is_in_a_pass = False
            self._after(root, baseline, versions)

    @untraced
    def _before(self, root: object) -> tuple[_Baseline, list[int]]:
        baseline = self._baselines.get(id(root))
        if baseline is None or baseline.snapshot.changes():
            self._baselines.pop(id(root), None)
            baseline = _take_baseline(root)
            self._baselines[id(root)] = baseline
        return baseline, _versions(baseline.uncopied)

    @untraced
    def _after(self, root: object, baseline: _Baseline, versions: list[int]) -> None:
        if versions != _versions(baseline.uncopied):
            self._has_missed_a_tensor = True
        for change in baseline.snapshot.changes():
            key = (id(change.holder.owner), type(change.holder), change.key)
            earlier = self._changes.get(key)
            if earlier is not None and change.holder.is_same(earlier.new, change.old):
                self._changes[key] = change._replace(old=earlier.old)
            else:
                self._changes[key] = change


class _FollowedIterator:
    def __init__(self, passes: Passes, data: object, iterator: Any) -> None:
        self._passes = passes
        self._data = data
        self._iterator = iterator

    def __iter__(self) -> _FollowedIterator:
        return self

    def __next__(self) -> Any:
        if not self._passes.follows(self._data):
            return next(self._iterator)
        return self._passes.run_pass(self._data, self._iterator.__next__)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)  # a copy in the making has none yet


def _take_baseline(root: object) -> _Baseline:
    """Note the state of all that this holds. Functions are not followed: a list that a hook fills is a result."""
    found = Reach([root], follows_code=False)
    modules = found.modules()
    sharded = {id(each) for module in snapshot.sharded_modules(modules) for each in own_parameters(module).values()}
    tensors = [each for each in found.of_type(torch.Tensor) if id(each) not in sharded and holders.has_values(each)]
    buffers = {id(each) for module in modules for each in own_buffers(module).values()}
    copied = snapshot.smallest((each for each in tensors if id(each) in buffers), _MAX_BUFFER_BYTES)
    copied += snapshot.smallest((each for each in tensors if id(each) not in buffers), _MAX_OTHER_BYTES)
    copied_ids = set(map(id, copied))
    uncopied = [each for each in tensors if id(each) not in copied_ids and not each.is_inference()]
    return _Baseline(Snapshot.of(found, map(holders.TensorValues, copied)), uncopied)


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors]


def _still_stands(change: Change) -> bool:
    return change.holder.is_same(change.holder.read().get(change.key, holders.MISSING), change.new)


def _is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _is_data(kind: type) -> bool:
    """Whether this is a class of loaders, samplers or streams: torch's, accelerate's, or an iterable of the user's."""
    if issubclass(kind, (torch.nn.Module, torch.Tensor, type, *CONTAINERS)):
        return False
    owner = _class_with_iter(kind)
    if owner is object or type(vars(owner)["__iter__"]) is not types.FunctionType:
        return False
    is_accelerates = any(base.__name__ == "DataLoaderAdapter" for base in kind.__mro__)
    return issubclass(kind, (DataLoader, Sampler, IterableDataset)) or is_accelerates or is_the_users(owner)


def _class_with_iter(kind: type) -> type:
    return next((base for base in kind.__mro__ if "__iter__" in vars(base)), object)
