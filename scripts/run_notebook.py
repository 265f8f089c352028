#!/usr/bin/env python3
"""Run a notebook in a real kernel of this interpreter, print its text, and fail if a process is left behind."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from nbdist._host.keeper import adopt_orphans

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SECONDS_TO_END = 5.0
_SECONDS_BETWEEN_SAMPLES = 0.5


class Descendants:
    """Every process that this one has had below it, and the most memory that they held together."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._seen: set[psutil.Process] = set()
        adopt_orphans()
        threading.Thread(target=self._watch, daemon=True).start()

    def left_behind(self) -> list[psutil.Process]:
        self._sample()
        return psutil.wait_procs(list(self._seen), _SECONDS_TO_END)[1]

    def _watch(self) -> None:
        while True:
            self._sample()
            time.sleep(_SECONDS_BETWEEN_SAMPLES)

    def _sample(self) -> None:
        total = 0
        for process in psutil.Process().children(recursive=True):
            self._seen.add(process)
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)  # forked ranks share most of their pages
        self.peak_bytes = max(self.peak_bytes, total)


def print_outputs(cell: Any, **_: object) -> None:
    for output in cell.outputs:
        text = output.get("text") or "\n".join(output.get("traceback", ())) or output.get("data", {}).get("text/plain")
        if text:
            print(_COLOURS.sub("", text).rstrip("\n"), flush=True)


def run(notebook: Any, folder: Path, sockets: str) -> bool:
    # With no folders to search, `python3` is this interpreter, whatever kernels the user has installed.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs, transport="ipc", ip=f"{sockets}/k")
    client = NotebookClient(notebook, manager, on_cell_executed=print_outputs, resources={"metadata": {"path": folder}})
    try:
        client.execute(cleanup_kc=True)
    except (CellExecutionError, DeadKernelError) as error:
        print(f"The notebook stopped at {getattr(error, 'ename', 'the death of its kernel')}.", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    path = parser.parse_args().notebook
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path} as a notebook: {error}")
    descendants, began = Descendants(), time.monotonic()
    with tempfile.TemporaryDirectory() as sockets:
        succeeded = run(notebook, path.resolve().parent, sockets)
    seconds, strays = time.monotonic() - began, descendants.left_behind()
    for process in strays:
        with contextlib.suppress(psutil.Error):
            print(f"Left behind, and now killed: {process.pid} {' '.join(process.cmdline())}", file=sys.stderr)
            process.kill()
    if strays or not succeeded:
        return 1
    print(f"\nRan {path.name} in {seconds:.0f} s and {descendants.peak_bytes / 1e6:.0f} MB. No process is left.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
