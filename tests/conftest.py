"""The tests are arranged by what they need: see docs/architecture.md."""

import os
import signal

import pytest

import nbdist
from support.notebook import Notebook


def pytest_configure():
    """A shell starts background jobs with these signals ignored, and every process of a test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """The tests' logs and kept pools stay apart from the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def new_notebook(tmp_path):
    """A kernel of its own, with nothing loaded."""
    with Notebook(tmp_path) as notebook:
        yield notebook


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """A kernel with a pool of two ranks, shared by a module's tests."""
    with Notebook(tmp_path_factory.mktemp("notebook")) as notebook:
        notebook.run("%load_ext nbdist\n%dist_init -n 2 --env CUDA_VISIBLE_DEVICES=")
        yield notebook


@pytest.fixture(scope="session")
def _pools():
    pools = {}
    yield pools
    for session in pools.values():
        session.shutdown()


@pytest.fixture
def pool(_pools):
    """`pool(3)` gives a session of three empty CPU ranks. Restarting them is far quicker than a new start."""

    def get(size, **options):
        key = repr((size, options))
        if key in _pools:
            _pools[key].restart()
        else:
            options["env"] = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
            _pools[key] = nbdist.start(size, quiet=True, **options)
        return _pools[key]

    return get


@pytest.fixture
def warm_pool(_pools):
    """As `pool`, but with the same processes, emptied: they need not import torch's lazy parts again."""

    def get(size, **options):
        key = repr(("warm", size, options))
        if key not in _pools:
            options["env"] = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
            _pools[key] = nbdist.start(size, quiet=True, **options)
            _pools[key].run("_bound = set(globals())")
            _NAMES_OF_A_NEW_RANK.update(_pools[key].pull("_bound", 0))
        _pools[key].interrupt()
        try:
            _pools[key].run(_EMPTY.format(_NAMES_OF_A_NEW_RANK))
        except nbdist.DistributedError:  # one failed test must not fail the rest
            _pools[key].restart()
            _pools[key].run(_EMPTY.format(_NAMES_OF_A_NEW_RANK))
        return _pools[key]

    return get


_NAMES_OF_A_NEW_RANK = set()
_EMPTY = """
for _name in set(globals()) - {} - {{"_name"}}:
    del globals()[_name]
dist.destroy_process_group()
"""
