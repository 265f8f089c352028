"""`nbdist run`, in place of torchrun."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist._tools.run.arguments import parse
from nbdist._tools.run.job import run_job
from nbdist._tools.run.launch import read_launch


def main(words: Sequence[str]) -> int:
    """Returns the exit status."""
    return run_job(read_launch(parse(words)))
