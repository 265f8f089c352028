"""Shows the table of nbdist's patches, with what became of each in the trial's pool."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbdist._tools.doctor.verdict import Verdict
from nbdist._torch import table


class Registry(NamedTuple):
    """The features of one rank."""

    installed: list[str]
    failed: dict[str, str]
    """Each with its reason."""


def verdict(registries: Sequence[Registry]) -> Verdict:
    if not registries:
        return Verdict("warning", "They could not be checked, since no pool started.", "Fix the all_reduce first.")
    failed = {name: reason for registry in registries for name, reason in registry.failed.items()}
    if not failed:
        return Verdict("ok", f"installed: {', '.join(registries[0].installed) or 'none'}")
    lines = [f"Not installed: {name} ({reason}). {table.BY_NAME[name].lost}." for name, reason in failed.items()]
    return Verdict("warning", "\n".join(lines), "Upgrade nbdist, or go back to an older version of torch.")


def as_data(registries: Sequence[Registry]) -> list[dict[str, Any]]:
    return [{**dataclasses.asdict(feature), "status": _status(feature, registries)} for feature in table.FEATURES]


def as_text(registries: Sequence[Registry]) -> str:
    lines = ["What nbdist patches on a rank:"]
    for feature in table.FEATURES:
        need = "a promise depends on it" if feature.is_promise else "optional"
        lines.append(f"  {feature.name} ({_status(feature, registries)}; {need})")
        lines += [f"    {_target(patch)}: {patch.reason}" for patch in feature.patches]
    return "\n".join(lines)


def _target(patch: table.Patch) -> str:
    attributes = patch.attributes.split()
    if len(attributes) == 1:
        return f"{patch.owner}.{attributes[0]}"
    return f"{patch.owner}.{{{', '.join(attributes)}}}"


def _status(feature: table.Feature, registries: Sequence[Registry]) -> str:
    if not registries:
        return "not checked"
    if any(feature.name in registry.failed for registry in registries):
        return "failed"
    if any(feature.name in registry.installed for registry in registries):
        return "installed"
    return "when needed"
