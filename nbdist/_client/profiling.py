"""Checks the options of a profile before anything runs, and writes its trace."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.facts import Timeline
from nbdist._protocol.traces import perfetto_trace

MIN_STEPS = 3
SECONDS_TO_WAIT = 60.0


def check_steps(steps: int | None) -> None:
    if steps is not None and not (isinstance(steps, int) and steps >= MIN_STEPS):
        raise OptionError(f"--steps takes a number of steps, from {MIN_STEPS} up, not {steps!r}")


def check_trace_file(name: str | os.PathLike[str] | None, kernels: bool = False) -> Path | None:
    """Check the name first, so that a typo does not cost the trace of a long run."""
    if name is None:
        if kernels:
            raise OptionError("--kernels adds torch.profiler's kernels to a trace. Name its file with --trace FILE")
        return None
    file = Path(name).expanduser().absolute()
    if os.path.isdir(file) or not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise OptionError(f"cannot write the trace to {file}. Name a file in a folder that exists and is writable")
    return file


def write_trace(timelines: Sequence[Timeline], file: Path) -> None:
    try:
        file.write_text(perfetto_trace(timelines), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write {file}: {error.strerror}") from None
