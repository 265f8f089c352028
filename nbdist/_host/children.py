"""Starts a function in a new process, by fork or by spawn."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from nbdist._host.lifetime import CLEAN_UP_SIGNAL, die_with_parent
from nbdist._protocol import facts, hosts
from nbdist._protocol.facts import Death

_SPAWNED = "import sys; sys.path[:] = {path!r}; from nbdist._host.children import spawned; spawned({spec})"


@dataclass(frozen=True)
class ChildSpec:
    module: str
    """The child calls this module's `main` with `arguments`."""
    arguments: tuple[object, ...]
    stdout: int
    stderr: int
    keep: tuple[int, ...]
    """The descriptors that the child inherits."""
    environment: Mapping[str, str]
    ignored_signals: tuple[str, ...] = ()
    """By name. A scheduler may send its signals to every process."""


def fork(spec: ChildSpec, others: Iterable[int]) -> int:
    """`others` are the parent's descriptors, which the child must not hold open."""
    gc.freeze()  # a collection in the child would touch, and so copy, every page of torch's objects
    pid = os.fork()
    if pid == 0:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(CLEAN_UP_SIGNAL, signal.SIG_DFL)
        for descriptor in set(others) - {spec.stdout, spec.stderr, *spec.keep}:
            os.close(descriptor)
        _run(spec)
    return pid


def spawn(spec: ChildSpec) -> int:
    reader, writer = os.pipe()  # the spec holds secret keys, so it must stay off the command line
    passed = {reader, spec.stdout, spec.stderr, *spec.keep}
    for descriptor in passed:
        os.set_inheritable(descriptor, True)
    command = [sys.executable, "-u", "-c", _SPAWNED.format(path=sys.path, spec=reader)]
    try:
        pid = os.posix_spawn(sys.executable, command, {**os.environ, **spec.environment})
    finally:
        for descriptor in passed:
            os.set_inheritable(descriptor, False)
        os.close(reader)
    with contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:
        pickle.dump(spec, pipe)
    return pid


def spawned(descriptor: int) -> NoReturn:
    with open(descriptor, "rb") as pipe:
        spec: ChildSpec = pickle.load(pipe)
    for kept in spec.keep:
        os.set_inheritable(kept, False)
    _run(spec)


def _run(spec: ChildSpec) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that its own children can be ended with it
        die_with_parent()
        for name in ("SIGTERM", *hosts.WARNING_SIGNALS):
            signal.signal(signal.Signals[name], signal.SIG_IGN if name in spec.ignored_signals else signal.SIG_DFL)
        os.dup2(spec.stdout, 1)
        os.dup2(spec.stderr, 2)
        for descriptor in {spec.stdout, spec.stderr}:
            os.close(descriptor)
        os.environ.update(spec.environment)
        gc.enable()
        importlib.import_module(spec.module).main(*spec.arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def describe_exit(status: int) -> str:
    return facts.describe_exit(os.waitstatus_to_exitcode(status))


def death_from_log(status: int, log: Path) -> Death:
    with contextlib.suppress(OSError):
        return Death(describe_exit(status), log.read_text(errors="replace")[-2000:])
    return Death(describe_exit(status))
