"""A script, as work for the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.message import message
from nbdist._protocol.nodes import ScriptCommand
from nbdist._protocol.requests import Code


@message
class Standalone:
    """The ranks were started for this one script, so it has their processes to itself, as under torchrun."""

    is_kept: bool = False
    """The ranks stay after a failure, so the script's variables must outlive its end."""
    environment: Mapping[str, str] = field(default_factory=dict)
    error_folder: str = ""
    """The folder for each rank's TORCHELASTIC_ERROR_FILE. By default it is in the pool's temporary folder."""
    one_stream: bool = False
    """stdout and stderr go to the same file. Only a shared pipe keeps them in order."""
    commands: tuple[ScriptCommand, ...] = ()
    """By rank, in a job where each node has a command line of its own."""


@message
class Script(Code):
    """Runs as `__main__`."""

    source: str = ""
    label: str = ""
    target: str = ""
    """A path, or the name of a module."""
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    standalone: Standalone | None = None
    """None on a notebook's pool, which goes on afterwards."""
