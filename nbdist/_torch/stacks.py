"""What the file and the name of a running function tell of what torch is doing."""

from __future__ import annotations

import os

import torch

FOLDER = os.path.dirname(torch.__file__) + os.sep
COMPILER = os.path.join(FOLDER, "_dynamo")
MODULES = os.path.join(FOLDER, "nn")
FSDP = os.path.join(FOLDER, "distributed", "fsdp")

INSIDE_A_MODEL = (MODULES, os.path.join(FOLDER, "autograd"), os.path.join(FOLDER, "distributed", "pipelining"))
"""One of these is on the stack during any forward or backward pass."""

_BEFORE_A_COLLECTIVE = {
    "nn/parallel/distributed.py": ("forward", "__init__"),
    "distributed/fsdp/": ("forward", "_pre_forward", "unshard", "_unshard_params", "_pre_state_dict_hook"),
    "distributed/c10d_logger.py": ("wrapper",),
    "distributed/distributed_c10d.py": ("batch_isend_irecv", "destroy_process_group"),
    "distributed/pipelining/": ("step", "eval"),
}


def prepares_a_collective(file: str, function: str) -> bool:
    """Whether this function of torch's changes a group, a reducer or a sharding on its way to a collective."""
    path = file.removeprefix(FOLDER)
    return any(function in names and path.startswith(place) for place, names in _BEFORE_A_COLLECTIVE.items())
