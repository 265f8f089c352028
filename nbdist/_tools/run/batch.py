"""One of a job's several commands: `nbdist run` on each node, or `nbdist wrap` for each rank."""

from __future__ import annotations

import dataclasses
import os
import socket

from nbdist._client.places import working_folder
from nbdist._launch.nodes.leader import Leader
from nbdist._launch.nodes.meeting import excuse, meet
from nbdist._launch.nodes.rendezvous import Rendezvous, StartFailed, own_files, own_network
from nbdist._protocol.nodes import BatchNode, ScriptCommand
from nbdist._protocol.report_text import report_text
from nbdist._tools.run.console import say
from nbdist._tools.run.follower import Follower
from nbdist._tools.run.launch import Launch
from nbdist._tools.run.leading import LeadingJob, report_on_start
from nbdist._tools.run.statuses import FAILURE


def take_part(launch: Launch) -> int:
    """Lead the job or follow its leader, and return the exit status."""
    os.environ.update(launch.options.env)  # each node's --env is for its own ranks
    launch = dataclasses.replace(launch, options=dataclasses.replace(launch.options, env={}))
    node = _own_node(launch)
    if launch.rendezvous is None:
        return LeadingJob(launch, node, None).run()
    try:
        part = meet(launch.rendezvous, node, launch.options.host_timeout, say)
    except StartFailed as failure:
        say(report_text(report_on_start(failure)))
        return FAILURE
    if isinstance(part, Leader):
        return LeadingJob(launch, node, part).run()
    return Follower(launch, node, part).run()


def stay_away(rendezvous: Rendezvous, problem: str) -> None:
    """Tell the other nodes of a mistake that may be this one's alone, such as a script that is missing."""
    excuse(rendezvous, BatchNode(socket.gethostname(), own_network(), 0, "", ScriptCommand("")), problem)


def _own_node(launch: Launch) -> BatchNode:
    script = launch.script
    layout = launch.options.script_layout
    assert layout is not None and layout.per_host is not None
    one_stream = launch.logs.is_plain and os.path.sameopenfile(1, 2)
    command = ScriptCommand(script.target, script.arguments, script.is_module, one_stream)
    node = BatchNode(socket.gethostname(), own_network(), layout.per_host, working_folder(), command)
    if launch.task:
        return dataclasses.replace(
            node, local_rank=launch.task.local_rank, variables=launch.task.variables, files=own_files()
        )
    return node
