"""The CUDA graphs that torch.compile captures for itself, as with mode="reduce-overhead"."""

from __future__ import annotations

from typing import Any

import torch

from nbdist._torch.names import imported


def graphs_of_the_compiler(device: torch.device) -> list[Any]:
    """Return them. Call this on the thread that runs the compiled code."""
    trees = imported("torch._inductor.cudagraph_trees")
    manager = trees.get_manager(device.index, create_if_none_exists=False) if trees else None
    if manager is None:
        return []
    nodes = list(manager.get_roots())
    for node in nodes:
        for children in node.children.values():
            nodes += children
    return [node.graph for node in nodes if node.graph is not None]
