"""Lets a rank's own child processes, such as DataLoader workers, use what a cell defined, and make groups.

Spawned children import this module, so it imports torch only when it must.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.abc
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import os
import sys
import types
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from nbdist._process.stack_dumps import DUMP_SIGNAL
from nbdist._torch import patches

_AS_UNDER_SPAWN = (
    "as under mp.spawn. A distributed cell already runs once per rank: call the function directly, as in "
    "`main(rank, world_size)`. Children that need a group of their own need a port or a file of their own."
)
_pools_ports: set[str] = set()


def install(scratch: Path, stacks: Path) -> None:
    """A child writes its stack to the file `stacks` when it is asked to."""
    note_pools_port(None)
    os.register_at_fork(after_in_child=lambda: _write_stack_on_request(stacks))
    with patches.feature("definitions for spawned children"):
        pickler: Any = multiprocessing.reduction.ForkingPickler
        pickler.reducer_override = _by_value_while_spawning
        patches.on_rollback(lambda: delattr(pickler, "reducer_override"))
    with patches.feature("rendezvous of child processes"):
        _keep_from_the_pool(_pools_ports)  # for forked children: the rank's own start-up bypasses this patch
        prepare = multiprocessing.spawn.get_preparation_data
        guard = {"nbdist": _GuardChild(_pools_ports, stacks)}
        patches.replace(multiprocessing.spawn, "get_preparation_data", lambda name: {**prepare(name), **guard})
    with patches.feature("multiprocessing's temporary folder"):
        # A killed rank cannot remove that folder of sockets, so put it where the keeper will.
        process: Any = multiprocessing.process.current_process()
        process._config["tempdir"] = str(scratch)


def note_pools_port(url: str | None) -> None:
    """Whatever port the rank's own start-up code names has come to mean the pool."""
    _pools_ports.update((os.environ.get("MASTER_PORT", ""), urllib.parse.urlparse(url or "").netloc.rpartition(":")[2]))


def _by_value_while_spawning(_: object, value: object) -> Any:
    """A spawned child has no `__main__` in which to look a cell's class up by name."""
    definition = isinstance(value, (type, types.FunctionType)) and getattr(value, "__module__", "") == "__main__"
    if definition and multiprocessing.context.get_spawning_popen() is not None and not _main_is_a_script():
        return _define, (cloudpickle.dumps((value, _classes_it_uses(value))),)
    return NotImplemented


def _main_is_a_script() -> bool:
    """A spawned child imports a script itself, and pickled copies would differ from the classes that it defines."""
    return vars(sys.modules["__main__"]).get("__loader__") is not None and hasattr(sys.modules["__main__"], "__file__")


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


@dataclass
class _GuardChild:
    ports: set[str]
    stacks: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_child, (self.ports, self.stacks)


def _write_stack_on_request(stacks: Path) -> None:
    with contextlib.suppress(OSError):  # no file descriptor is left
        faulthandler.register(DUMP_SIGNAL, os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), False)


def _guard_child(ports: set[str], stacks: Path) -> None:
    """Runs in a spawned child."""
    _write_stack_on_request(stacks)
    if "torch.distributed" in sys.modules:
        _keep_from_the_pool(ports)
    else:
        sys.meta_path.insert(0, _WhenTorchIsImported(ports))


@dataclass
class _WhenTorchIsImported(importlib.abc.MetaPathFinder):
    ports: set[str]

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch.distributed.distributed_c10d":
            _keep_from_the_pool(self.ports)


def _keep_from_the_pool(ports: set[str]) -> None:
    """A child's inherited environment would lead it into the pool's store, to wait for good."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    stock = rendezvous._create_c10d_store

    def create_store(hostname: str, port: int, *arguments: Any, **named: Any) -> Any:
        if str(port) in ports:
            raise RuntimeError(f"A child process of a rank tried to join the pool's process group, {_AS_UNDER_SPAWN}")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # nobody serves this port, unless the first child does
        try:
            return stock(hostname, port, *arguments, **named)
        except RuntimeError as error:
            if "address already in use" not in str(error).lower():
                raise
            raise RuntimeError(f"A child process of a rank found port {port} taken, {_AS_UNDER_SPAWN}") from error

    patches.replace(rendezvous, "_create_c10d_store", create_store)
