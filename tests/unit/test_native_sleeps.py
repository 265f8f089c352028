"""Which sleeps a signal would cut short."""

import subprocess
import sys

import psutil
import pytest

from nbdist._process.native_sleeps import is_at_work, would_be_cut_short
from support import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's system call")
@pytest.mark.parametrize(
    ("call", "expected"),
    [("libc.sleep(600)", True), ("time.sleep(600)", False), ("while True: libc.usleep(5000)", False)],
)
def test_only_a_long_sleep_of_c_is_at_risk(call, expected):
    code = f"import ctypes, time\nlibc = ctypes.CDLL(None)\nprint(flush=True)\n{call}"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
            assert would_be_cut_short(child.pid, child.pid) == expected
        finally:
            child.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's system call")
@pytest.mark.parametrize(("call", "expected"), [("time.sleep(600)", False), ("while True: pass", True)])
def test_a_thread_that_gets_no_cpu_time_in_mid_work_is_still_at_work(call, expected):
    code = f"import time\nprint(flush=True)\n{call}"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            process = psutil.Process(child.pid)
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING or process.cpu_times().user > 0.2)
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            assert is_at_work(child.pid, child.pid) == expected
        finally:
            child.kill()
