"""What the tests and the benchmarks share."""

import os
import time

import psutil
import pytest

PATIENCE = 120.0
"""Seconds after which a test gives up. No test asserts on speed."""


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
