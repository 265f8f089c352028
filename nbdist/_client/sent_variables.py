"""Which variables of the client's environment go to other hosts, and the notices that name them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from nbdist._launch.options import Options
from nbdist._launch.slurm import outside_any_job

_FOR_THE_FIRST_HOST = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_SWITCH_OR_COUNT = re.compile(r"|\d{1,3}|true|false|yes|no|on|off", re.IGNORECASE)
_OF_ONE_MACHINE = re.compile(
    r"(LD_\w+|PYTHON)?PATH|LD_PRELOAD|HOME|USER|TMPDIR|DISPLAY|(SSH|XDG|CONDA|JPY|JUPYTER)_\w+"
)
# These only hold back more: a secret that was typed into a cell, where the name or the form gives it away.
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE|SESSION|DSN|WEBHOOK|PWD|(^|_)(PAT|PW|PIN|JWT)($|_)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/]+@")


def has_other_hosts(options: Options) -> bool:
    return bool(options.slurm) or not all(host.is_local for host in options.host_list)


def may_leave_this_machine(name: str, value: str | None, cells: Iterable[str]) -> bool:
    """Whether a variable that the notebook has changed, or with None removed, may be sent to other hosts.

    A name cannot show that a value is no secret, so the value must: it is written out in one of the notebook's cells,
    or is a switch, a small count or the path of something that exists. What came from a prompt, a `.env` file or a
    vault is none of these, whatever it is called.
    """
    if _SECRET_NAME.search(name) or _OF_ONE_MACHINE.fullmatch(name) or _URL_WITH_PASSWORD.search(value or ""):
        return False
    if value is None or _SWITCH_OR_COUNT.fullmatch(value) or os.path.exists(value):
        return True
    assignment = re.compile(rf"\b{re.escape(name)}\W{{1,8}}{re.escape(value)}(?!\w)")
    return any(assignment.search(cell) for cell in cells)


def for_the_first_host() -> dict[str, str]:
    """What a launcher on another machine is given, so that it chooses the network as one here would."""
    return {name: os.environ[name] for name in _FOR_THE_FIRST_HOST if name in os.environ}


def describe_at_start(options: Options) -> str:
    """Name the variables that the start of this pool sends to other hosts. Empty if there are none."""
    if not has_other_hosts(options):
        return ""
    sentences = []
    names = {*options.env, *for_the_first_host()}
    if names:
        sentences.append(f"These environment variables go to the other hosts: {', '.join(sorted(names))}.")
    if options.slurm:
        inherited = sorted(outside_any_job().keys() - names)
        sentences.append(f"Slurm passes this process's environment on to the nodes: {', '.join(inherited)}.")
    return " ".join(sentences)
