"""`nbdist run`, in place of torchrun, and `nbdist wrap`, for one rank under any launcher."""

from __future__ import annotations

import os
from collections.abc import Sequence

from nbdist._errors import OptionError
from nbdist._tools.run.arguments import parse, parse_for_wrap
from nbdist._tools.run.job import Job
from nbdist._tools.run.launch import Launch, read_launch, read_wrapped_launch
from nbdist._tools.run.rendezvous import read_rendezvous
from nbdist._tools.run.tasks import read_task


def main(words: Sequence[str]) -> int:
    """Returns the exit status."""
    given = parse(words)
    try:
        launch = read_launch(given)
    except OptionError as error:
        if not (given.hosts or given.hostfile or given.slurm) and (rendezvous := read_rendezvous(given)):
            from nbdist._tools.run.batch import stay_away

            stay_away(rendezvous, str(error))
        raise
    return _run(launch)


def wrap(words: Sequence[str]) -> int:
    """Returns the exit status."""
    given = parse_for_wrap(words)
    task = read_task(os.environ, given.port)
    try:
        launch = read_wrapped_launch(given, task)
    except OptionError as error:
        if task.rendezvous:
            from nbdist._tools.run.batch import stay_away

            stay_away(task.rendezvous, str(error))
        raise
    return _run(launch)


def _run(launch: Launch) -> int:
    if launch.rendezvous is None and launch.task is None:
        return Job(launch).run()
    from nbdist._tools.run.batch import take_part  # a job of one command is spared these imports

    return take_part(launch)
