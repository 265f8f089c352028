"""Whether the hosts' software fits together. Pure. Each host checks nbdist's own version as it starts."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

from nbdist._protocol.launcher import Loss

Versions = Mapping[str, Mapping[str, str]]
"""By host, then by package."""


def find_misfit(versions: Versions) -> Loss | None:
    """Pickled functions need the same Python, and the collectives' wire formats the same torch."""
    checks = (("python", "Python", minor), ("torch", "torch", lambda version: version.partition("+")[0]))
    for package, title, significant in checks:
        if pair := _outlier(versions, package, significant):
            odd, usual = pair
            return Loss(
                f"{odd} has {title} {versions[odd][package]}, but {usual} has {versions[usual][package]}",
                f"Install the same {title} on both, or choose another interpreter with --python {odd}=PATH.",
            )
    return None


def remarks(versions: Versions, notebook_python: str) -> list[str]:
    notes = []
    if pair := _outlier(versions, "torch", str):
        odd, usual = pair
        builds = f"{versions[odd]['torch']} on {odd}, {versions[usual]['torch']} on {usual}"
        notes.append(f"The builds of torch differ ({builds}), and NCCL may not connect them.")
    python = next(iter(versions.values()))["python"]
    if minor(python) != minor(notebook_python):
        notes.append(f"The ranks run Python {python} and the notebook {notebook_python}: push data, not functions.")
    return notes


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _outlier(versions: Versions, package: str, significant: Callable[[str], str]) -> tuple[str, str] | None:
    """A host that differs from the majority, and one of the majority."""
    hosts = collections.defaultdict(list)
    for host, found in versions.items():
        hosts[significant(found[package])].append(host)
    usual, *others = sorted(hosts.values(), key=len, reverse=True)
    return (others[0][0], usual[0]) if others else None
