"""Lets a rank's own child processes, such as DataLoader workers, use what a cell defined, and make groups.

Spawned children import this module, so it imports torch only when it must.
"""

from __future__ import annotations

import functools
import multiprocessing.context
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import os
import sys
import types
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from nbdist._process import after_import, log
from nbdist._process.stack_dumps import answer_requests
from nbdist._torch import loader_workers, patches, store_creation
from nbdist._training.saves import preemption

_AS_UNDER_SPAWN = (
    "as under mp.spawn. A distributed cell already runs once per rank: call the function directly, as in "
    "`main(rank, world_size)`. Children that need a group of their own need a port or a file of their own."
)
_pools_ports: set[str] = set()


def install(scratch: Path, stacks: Path, runs_cells: bool) -> None:
    """Prepare for this rank's children. One writes its stack to the file `stacks` when it is asked to."""
    # A worker's death would fail the step before a cell's last save. Any worker may serve such a cell later.
    in_a_worker = functools.partial(preemption.outlast_sigterm, scratch) if runs_cells else None
    if in_a_worker:
        with patches.feature("workers at a last save"):
            loader_workers.after_setting_handlers(in_a_worker)
            loader_workers.kill_those_that_stay()
    note_pools_port(None)
    os.register_at_fork(after_in_child=lambda: _write_stack_on_request(stacks))
    with patches.feature("definitions for spawned children"):
        pickler: Any = multiprocessing.reduction.ForkingPickler
        pickler.reducer_override = _by_value_while_spawning
        patches.on_rollback(lambda: delattr(pickler, "reducer_override"))
    with patches.feature("rendezvous of child processes"):
        # Forked children inherit this patch. The rank's own start-up bypasses it.
        store_creation.wrap(functools.partial(_create_store_outside_the_pool, _pools_ports))
        prepare = multiprocessing.spawn.get_preparation_data
        setup = {"nbdist": _ChildSetup(_pools_ports, stacks, in_a_worker)}
        patches.replace(multiprocessing.spawn, "get_preparation_data", lambda name: {**prepare(name), **setup})
    with patches.feature("multiprocessing's temporary folder"):
        # A killed rank cannot remove that folder of sockets, so put it where the keeper will.
        process: Any = multiprocessing.process.current_process()
        process._config["tempdir"] = str(scratch)


def note_pools_port(url: str | None) -> None:
    """Note the ports that the rank's own start-up code names, since those have come to mean the pool."""
    _pools_ports.add(os.environ.get("MASTER_PORT", ""))
    _pools_ports.add(urllib.parse.urlparse(url or "").netloc.rpartition(":")[2])


def _by_value_while_spawning(_: object, value: object) -> Any:
    """Pickle a cell's class or function by value, since a spawned child has no `__main__` to look it up in."""
    if not isinstance(value, (type, types.FunctionType)) or getattr(value, "__module__", "") != "__main__":
        return NotImplemented
    if multiprocessing.context.get_spawning_popen() is None:
        return NotImplemented
    if _main_is_a_script():  # the child imports it, and pickled copies would differ from the classes that it defines
        return NotImplemented
    return _define, (cloudpickle.dumps((value, _classes_it_uses(value))),)


def _main_is_a_script() -> bool:
    main = sys.modules["__main__"]
    return vars(main).get("__loader__") is not None and hasattr(main, "__file__")


def _classes_it_uses(value: object) -> list[type]:
    """Return the cells' classes in the value's pickle. The child may send instances back, as in a batch."""
    found: list[type] = []

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if isinstance(item, type) and item.__module__ == "__main__":
                found.append(item)
            return super().reducer_override(item)

    Finder(types.SimpleNamespace(write=len)).dump(value)
    return found


def _define(pickled: bytes) -> Any:
    """Unpickle a definition in the child, and put the classes where pickle will look for them."""
    value, classes = cloudpickle.loads(pickled)
    vars(sys.modules["__main__"]).update({cls.__name__: cls for cls in classes})
    return value


@dataclass
class _ChildSetup:
    """Sets a spawned child up by being unpickled in it."""

    ports: set[str]
    stacks: Path
    in_a_worker: Callable[[], None] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_spawned_child, (self.ports, self.stacks, self.in_a_worker)


def _set_up_spawned_child(ports: set[str], stacks: Path, in_a_worker: Callable[[], None] | None) -> None:
    def patch_torch() -> None:
        with patches.feature("rendezvous of child processes"):
            store_creation.wrap(functools.partial(_create_store_outside_the_pool, ports))

    def patch_workers() -> None:
        if in_a_worker:
            with patches.feature("workers at a last save"):
                loader_workers.after_setting_handlers(in_a_worker)

    _write_stack_on_request(stacks)
    after_import.register(store_creation.MODULE, patch_torch)
    after_import.register(loader_workers.SIGNALS_MODULE, patch_workers)


def _write_stack_on_request(stacks: Path) -> None:
    with log.swallowing("prepare a child process to write its stack"):  # no file descriptor is left
        descriptor = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        answer_requests(descriptor)


def _create_store_outside_the_pool(
    ports: set[str], create: Callable[..., Any], hostname: str, port: int, *arguments: Any, **named: Any
) -> Any:
    """Refuse the pool's ports. A child's inherited environment would lead it into that store, to wait for good."""
    if str(port) in ports:
        raise RuntimeError(f"A child process of a rank tried to join the pool's process group, {_AS_UNDER_SPAWN}")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # nobody serves this port, unless the first child does
    try:
        return create(hostname, port, *arguments, **named)
    except RuntimeError as error:
        if "address already in use" not in str(error).lower():
            raise
        raise RuntimeError(f"A child process of a rank found port {port} taken, {_AS_UNDER_SPAWN}") from error
