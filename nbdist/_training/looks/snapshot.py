"""Notes the state of some objects, tells what has changed since, and puts that back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._torch.modules import own_buffers, own_parameters
from nbdist._training.looks import holders, reach
from nbdist._training.looks.holders import MISSING, Holder
from nbdist._training.values.kinds import has_base

_MAX_ARRAY_BYTES = 16 << 20  # for all arrays together. Larger ones are data, which a copy would double


class Change(NamedTuple):
    holder: Holder
    key: Any
    old: Any
    new: Any


class Snapshot:
    def __init__(self, kept: Iterable[Holder], modules: Sequence[Any] = ()) -> None:
        """The attributes of `modules` are put back even if another thread can reach them."""
        self.states = [(holder, holder.read()) for holder in kept]
        self.modules = modules

    @classmethod
    def of(cls, found: reach.Reach, more: Iterable[Holder] = ()) -> Snapshot:
        """Note all of the state that Python holds. What tensors hold is left to the caller."""
        modules = found.modules()
        swapped = {id(own_parameters(module)) for module in sharded_modules(modules)}
        objects = (each for each in found.objects.values() if id(each) not in swapped)
        kept = [holder for each in objects for holder in holders.holders_of(each)]
        kept += [holders.Items(variables, names) for variables, names in found.globals.values()]
        arrays = [each for each in found.of_type(numpy.ndarray) if is_plain_array(each)]
        kept += map(holders.ArrayValues, smallest(arrays, _MAX_ARRAY_BYTES))
        return cls([*kept, *more], modules)

    def changes(self) -> list[Change]:
        return [Change(holder, *each) for holder, before in self.states for each in holder.differences(before)]

    def put_back(self) -> bool:
        """Return whether all changes could be undone: see `this_threads`."""
        every = self.changes()
        changes = this_threads(every, self.modules)
        for change in changes:
            change.holder.write(change.key, change.old)
        shrunk = {change.holder for change in changes if change.new is MISSING}
        for holder, before in self.states:
            if holder in shrunk and isinstance(holder, holders.Items):
                holder.restore_order(before)
        return len(changes) == len(every)


def this_threads(changes: list[Change], modules: Sequence[Any]) -> list[Change]:
    """Leave out the changes that another thread of the user's may have made, since undoing them would lose its work."""
    if not changes:
        return changes
    others = reach.of_other_threads()
    shared = others.objects.keys() | others.globals.keys()
    if not shared:
        return changes
    for module in modules:
        shared -= {id(vars(module)), id(own_buffers(module)), *map(id, own_buffers(module).values())}

    def is_shared(change: Change) -> bool:
        owner = id(change.holder.owner)
        return owner in shared and (owner not in others.globals or change.key in others.globals[owner][1])

    return [change for change in changes if not is_shared(change)]


def sharded_modules(modules: Iterable[Any]) -> list[Any]:
    """Return the modules whose parameters a sharding swaps. They must stay as its own records have them."""
    wrappers = (each for each in modules if reach.is_sharding_wrapper(each) or has_base(each, "FSDPModule"))
    return list({id(inner): inner for wrapper in wrappers for inner in wrapper.modules()}.values())


@contextlib.contextmanager
def keeping_shards(modules: Iterable[Any]) -> Iterator[None]:
    """Shard again what a forward pass leaves gathered under FSDP2, where `model.zero_grad()` would miss the shards."""
    sharded = [(each, list(map(id, each.parameters()))) for each in modules if has_base(each, "FSDPModule")]
    try:
        yield
    finally:
        for module, parameters in sharded:
            if parameters != list(map(id, module.parameters())):
                module.reshard()


def smallest(arrays: Iterable[numpy.ndarray[Any, Any] | torch.Tensor], max_bytes: int) -> list[Any]:
    """Return as many of the arrays or tensors as fit into `max_bytes` together."""
    chosen = []
    for array in sorted(arrays, key=lambda each: each.nbytes):
        max_bytes -= array.nbytes
        if max_bytes < 0:
            break
        chosen.append(array)
    return chosen


def is_plain_array(array: Any) -> bool:
    return type(array) is numpy.ndarray and array.flags.writeable and array.size > 0 and not array.dtype.hasobject
