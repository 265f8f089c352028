"""A look at a pool's own processes and records."""

import os
from pathlib import Path

import psutil

from nbdist._protocol import clients
from nbdist._protocol.listener import Listener
from support import is_running, wait_until

# It runs first in every interpreter that a pool starts, and hands on to any other sitecustomize.
_HOOK = """
import importlib.machinery, importlib.util, os, sys
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
if "nbdist._coordinator" in sys.orig_argv[-1]:
    exec({code!r})
"""


def engines(session):
    return session._connection.ask(clients.GetEngines())


def log_of(session):
    return Path(session._connection.place.log_file).read_text()


def coordinator_of(session):
    """Of a pool that this process has started."""

    def newest():
        process = psutil.Process(int(log_of(session).rpartition("the coordinator is process ")[2].split()[0]))
        return is_running(process) and process

    return wait_until(newest)


def in_coordinator(folder, code):
    """The PYTHONPATH under which a new pool's coordinator first runs this code."""
    (folder := folder / "hook").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_HOOK.format(code=code))
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


class Board(Listener):
    """Keeps the latest report on a running cell."""

    report = None

    def update(self, report):
        self.report = report
