"""pytest fixtures that run a test's code on a pool. Opt in with `pytest_plugins = ["nbdist.testing"]`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import pytest

import nbdist
from nbdist._client import CellResult, Session
from nbdist._client.arguments import Ranks
from nbdist._client.job import JobHandle
from nbdist._launch.options import Options
from nbdist._protocol.listener import ListenerFactory
from nbdist._protocol.requests import Code, Verify
from nbdist._views import new_listener

_MARKER = "nbdist(num_processes, **options): the options of nbdist.start for this test's dist_pool"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("nbdist_ranks", "ranks in dist_pool, unless a test's marker says otherwise", default="2")
    parser.addini("nbdist_timeout", "seconds after which a cell of dist_pool is stopped; 0 for never", default="300")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)


class _TimedSession(Session):
    """A cell that only waits is no provable hang, but in CI nobody is there to press the stop button."""

    default_timeout: float | None = None

    def begin(
        self,
        code: Code | Verify,
        ranks: Ranks = None,
        timeout: float | None = None,
        background: bool = False,
        listen: ListenerFactory | None = None,
        fail_fast: bool = False,
    ) -> JobHandle[CellResult]:
        timeout = self.default_timeout if timeout is None else timeout
        return super().begin(code, ranks, timeout, background, listen, fail_fast)


class _WarmPool:
    """Only the latest pool is kept, so that memory and GPUs do not fill up with those of earlier tests."""

    def __init__(self) -> None:
        self._session: _TimedSession | None = None

    def with_empty_ranks(self, options: Options) -> _TimedSession:
        if self._session and self._session.is_alive and self._session.options == options:
            self._session.options = options  # the time-outs may differ
            self._session.restart()
        else:
            self.close()
            self._session = _TimedSession(options, new_listener)
        return self._session

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.shutdown()


@pytest.fixture(scope="session")
def _nbdist_warm_pool() -> Iterator[_WarmPool]:
    warm = _WarmPool()
    yield warm
    warm.close()


@pytest.fixture
def dist_pool(request: pytest.FixtureRequest, _nbdist_warm_pool: _WarmPool) -> Iterator[Session]:
    """A session whose ranks are new and empty, but forked from a process that has torch imported already."""
    marker = request.node.get_closest_marker("nbdist")
    arguments, options = (marker.args, dict(marker.kwargs)) if marker else ((), {})
    try:
        if not arguments and not options.keys() & {"num_processes", "gpu_ids", "hosts", "hostfile", "slurm"}:
            options["num_processes"] = _setting(request.config, "nbdist_ranks", int)
        timeout = _setting(request.config, "nbdist_timeout", float) or None
        chosen = Options(*arguments, **options)
    except (nbdist.OptionError, TypeError) as error:
        raise pytest.fail.Exception(f"dist_pool: {error}", pytrace=False) from None
    session = _nbdist_warm_pool.with_empty_ranks(chosen)
    session.default_timeout = None
    # What the test can import, the ranks can: pytest adds its own folders to the path.
    if chosen.python is None:
        folders = [os.path.abspath(folder) for folder in sys.path]
        session.run(f"import sys; sys.path[:0] = [p for p in {folders!r} if p not in sys.path]; del sys")
    session.default_timeout = timeout
    yield session
    if session.is_alive:
        if session.interrupt():
            with contextlib.suppress(nbdist.Interrupted):
                session.wait()
        else:
            session.wait()  # the failure of a background cell must not pass unseen, nor reach the next test


def _setting(config: pytest.Config, name: str, kind: type[Any]) -> Any:
    try:
        return kind(config.getini(name))
    except ValueError:
        raise nbdist.OptionError(f"{name} must be a number, not {config.getini(name)!r}") from None
