"""Lets a rank's own child processes, such as DataLoader workers, use what was defined in a cell.

Spawned children import this module, so it imports torch only when it must.
"""

from __future__ import annotations

import importlib.abc
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import sys
import types
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle


def install(scratch: Path) -> None:
    pickler: Any = multiprocessing.reduction.ForkingPickler
    pickler.reducer_override = _by_value_while_spawning
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "nbdist": _GuardChild()}
    # A killed rank cannot remove multiprocessing's folder of sockets, so put it where the keeper will.
    process: Any = multiprocessing.process.current_process()
    process._config["tempdir"] = str(scratch)


def refuse_rendezvous(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "A child process of a rank tried to join a process group, as under mp.spawn. A distributed cell already runs "
        "once per rank: call the function directly, as in `main(rank, world_size)`."
    )


def _by_value_while_spawning(_: object, value: object) -> Any:
    """A spawned child has no `__main__` in which to look a cell's class up by name."""
    definition = isinstance(value, (type, types.FunctionType)) and getattr(value, "__module__", "") == "__main__"
    if definition and multiprocessing.context.get_spawning_popen() is not None:
        return _define, (cloudpickle.dumps((value, _classes_it_uses(value))),)
    return NotImplemented


def _classes_it_uses(value: object) -> list[type]:
    """The child may send their instances back, such as a batch that is a dataclass."""
    found: list[type] = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if isinstance(item, type) and item.__module__ == "__main__":
                found.append(item)
            return super().reducer_override(item)

    Finder(types.SimpleNamespace(write=len)).dump(value)
    return found


def _define(pickled: bytes) -> Any:
    value, classes = cloudpickle.loads(pickled)
    vars(sys.modules["__main__"]).update({cls.__name__: cls for cls in classes})
    return value


class _GuardChild:
    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_child, ()


def _guard_child() -> None:
    """Runs in a spawned child. Its parent's environment would lead it into the pool's store, to wait for good."""
    if "torch.distributed" in sys.modules:
        _refuse_in_child()
    else:
        sys.meta_path.insert(0, _WhenTorchIsImported())


class _WhenTorchIsImported(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch.distributed.distributed_c10d":
            _refuse_in_child()


def _refuse_in_child() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, refuse_rendezvous))
