"""`nbdist run`, in place of torchrun, and `nbdist wrap`, for one rank under any launcher."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist._errors import OptionError
from nbdist._tools.run.arguments import parse, parse_for_wrap
from nbdist._tools.run.job import Job
from nbdist._tools.run.launch import Launch, read_launch, read_wrapped_launch
from nbdist._tools.run.rendezvous import read_rendezvous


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
    return _run(read_wrapped_launch(parse_for_wrap(words)))


def _run(launch: Launch) -> int:
    if launch.rendezvous is None and launch.task is None:
        return Job(launch).run()
    from nbdist._tools.run.batch import take_part  # a job of one command is spared these imports

    return take_part(launch)
