"""What the tests and the benchmarks share."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

PATIENCE = float(os.environ.get("NBDIST_TEST_PATIENCE", 120))
"""Seconds after which a test gives up. No test asserts on speed."""


def share_of(rounds):
    """`make test-fast` runs only a share of each seeded test's rounds."""
    return round(rounds * float(os.environ.get("NBDIST_SHARE_OF_SEEDS", 1)))


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def require(available, reason):
    """Skip, except in CI, which installs everything."""
    if not available:
        (pytest.fail if os.environ.get("NBDIST_NO_SKIPS") else pytest.skip)(reason)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def busy_cores(count=2):
    """The loops end with their parent, should that be killed."""
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    processes = [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def table(names, rows):
    """Parametrize a test by `rows`, which has the values for `names` under each case's title."""
    return pytest.mark.parametrize(names, rows.values(), ids=rows.keys())
