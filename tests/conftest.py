"""The tests are arranged by what they need: see docs/architecture.md."""

import os
import signal
from pathlib import Path

import pytest

import nbdist
from support.notebook import Notebook

_FOLDERS_THAT_SHARE_A_SET_UP = ("browser", "clusters", "emulator", "gpu")  # several browsers starve each other


def _group_of(item):
    """Name the tests that run together, in order: those of one file, or of a folder that shares a set-up."""
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    return folder if folder in _FOLDERS_THAT_SHARE_A_SET_UP else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under pytest-xdist, as in `make test`, give each group to one worker."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))


@pytest.fixture(scope="session", autouse=True)
def _default_signals():
    """Give the tests' processes the usual signals, although nohup or a shell's `&` may have made this one ignore them.

    An ignored signal stays so across exec, and a handled one does not. With a handler that does nothing, this process
    goes on ignoring it.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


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


@pytest.fixture(scope="module")
def _used_pools(request, _pools):
    """The keys of the pools that one file has used. Its ranks end with it, since a test may have left one spinning.

    Only the plain pools stay for the next file, with new ranks.
    """
    used = set()
    yield used
    if _group_of(request.node) == "gpu":  # these start slowly, and gpu/conftest.py limits their number
        return
    for key in used & _pools.keys():
        _, size, options = key
        if options == "{}" and size <= _MAX_RANKS_KEPT:
            _pools[key].interrupt()
            _pools[key].restart()
        else:
            _pools.pop(key).shutdown()


def _start(size, options):
    env = {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}
    return nbdist.start(size, quiet=True, **{**options, "env": env})


@pytest.fixture
def pool(_pools, _used_pools):
    """`pool(3)` gives a session of three empty CPU ranks. Restarting them is far quicker than a new start."""

    def get(size, **options):
        key = ("new", size, repr(options))
        if key not in _pools:
            _pools[key] = _start(size, options)
        else:
            _pools[key].restart()
        _used_pools.add(key)
        return _pools[key]

    return get


@pytest.fixture
def warm_pool(_pools, _used_pools):
    """As `pool`, but with the same processes throughout a file, emptied: they need not import anything again."""

    def get(size, **options):
        key = ("warm", size, repr(options))
        if key not in _pools:
            _pools[key] = _start(size, options)
            _pools[key].run("_bound = set(globals())")
            _NAMES_OF_A_NEW_RANK.update(_pools[key].pull("_bound", 0))
        _used_pools.add(key)
        _pools[key].interrupt()
        try:
            _pools[key].run(_EMPTY.format(_NAMES_OF_A_NEW_RANK))
        except nbdist.DistributedError:  # one failed test must not fail the rest
            _pools[key].restart()
            _pools[key].run(_EMPTY.format(_NAMES_OF_A_NEW_RANK))
        return _pools[key]

    return get


_MAX_RANKS_KEPT = 4
_NAMES_OF_A_NEW_RANK = set()
_EMPTY = """
for _name in set(globals()) - {} - {{"_name"}}:
    del globals()[_name]
dist.destroy_process_group()
"""
