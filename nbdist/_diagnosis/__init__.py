"""Snapshots in, a Report out. Pure: no I/O, no clock and no torch."""

from nbdist._diagnosis.explain import explain
from nbdist._diagnosis.judge import Finding, judge
from nbdist._diagnosis.wait_graph import RankView, WaitGraph

__all__ = ["Finding", "RankView", "WaitGraph", "explain", "judge"]
