"""The NCCL operations that each CUDA graph has captured. An abort or a shutdown waits until such graphs are gone."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import Communicator
from nbdist._guard.records import Record
from nbdist._torch import graph_trees

Captured = dict[Communicator, list[Record]]

by_graph: weakref.WeakKeyDictionary[Any, Captured] = weakref.WeakKeyDictionary()
were_reset: weakref.WeakSet[Any] = weakref.WeakSet()
"""The graphs that nbdist has reset, and that have not been captured again."""


def reset_graphs(communicators: Collection[Communicator] | None) -> int:
    """Reset the graphs that use these communicators, or all graphs for None. Return how many were reset."""
    graphs = []
    for graph, captured in list(by_graph.items()):
        if communicators is None or any(communicator in captured for communicator in communicators):
            graphs.append(graph)
    for graph in graphs:
        were_reset.add(graph)
        graph.reset()
    return len(graphs)


def drop_those_of_the_compiler(device: torch.device) -> int:
    """Have torch.compile start afresh if any of its own graphs were reset, and return how many were.

    It would go on replaying them, and only a reset of the whole compiler makes it capture them again.
    """
    if not were_reset:
        return 0
    count = sum(graph in were_reset for graph in graph_trees.graphs_of_the_compiler(device))
    if count:
        torch.compiler.reset()
    return count
