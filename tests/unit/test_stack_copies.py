"""Reading another thread's stack while that thread runs."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

import nbdist
from nbdist._process import atomic
from support import PATIENCE

# A collection in the reader lets the main thread go on, and return from the frames that are being read.
RACE = """
import gc, threading, time
from concurrent.futures import ThreadPoolExecutor
from nbdist._process import frames, stack_copies

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.0002)

def read(main):
    for _ in range(300):
        Garbage()
        stack = frames.walk({read})
        assert stack[-1].f_code.co_name == "<module>"
        time.sleep(0.0001)

def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(0.0001)

def wide(depth, a=1, b=2, c=3, d=4, e=5, f=6):
    return wide(depth - 1) if depth else time.sleep(0.0001)

gc.set_threshold(50)
reading = ThreadPoolExecutor().submit(read, threading.get_ident())
while not reading.done():
    narrow(60)
    wide(70)
reading.result()
"""


@pytest.mark.parametrize("read", ["stack_copies.innermost_frames()[main]", "stack_copies.innermost(main)"])
def test_a_collection_during_the_reading_does_no_harm(read):
    done = subprocess.run([sys.executable, "-c", RACE.format(read=read)], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("is_on", [True, False])
def test_the_users_setting_of_the_collector_stays(is_on):
    was_on = gc.isenabled()
    (gc.enable if is_on else gc.disable)()
    try:
        assert atomic.collect(map(int, "12")) == [1, 2] and gc.isenabled() == is_on
        with pytest.raises(ValueError):
            atomic.collect(map(int, "x"))
        assert gc.isenabled() == is_on
    finally:
        (gc.enable if was_on else gc.disable)()


def test_no_other_file_reads_the_frames_of_other_threads():
    files = Path(nbdist.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "_current_frames" in file.read_text()] == ["stack_copies.py"]
