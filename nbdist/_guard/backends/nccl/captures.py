"""The NCCL operations that each CUDA graph has captured. An abort or a shutdown waits until such graphs are gone."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

from nbdist._guard.backends.nccl.launches import Communicator
from nbdist._guard.records import Record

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
