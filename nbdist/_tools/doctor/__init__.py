"""Checks a machine. Each problem comes with its fix."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections.abc import Callable, Sequence

from nbdist._launch.options import Options
from nbdist._tools.doctor import machine, pools, software, trial
from nbdist._tools.doctor.verdict import Verdict

__all__ = ["Options", "examine", "is_healthy", "show"]

Checks = dict[str, Verdict]


def examine(options: Options) -> Checks:
    registries: list[trial.Registry] = []
    checks: Sequence[tuple[str, Callable[[], Verdict]]] = (
        ("versions", software.versions),
        ("gpus", lambda: machine.gpus(options)),
        ("shared memory", machine.shared_memory),
        ("memory", machine.memory),
        ("open files", machine.open_files),
        ("host name", machine.host_name),
        ("widgets", software.widgets),
        ("kept pools", pools.kept),
        ("logs", pools.log_folder),
        ("all_reduce", lambda: trial.all_reduce(options, registries)),
        ("patches", lambda: trial.patches(registries)),
    )
    return {name: _attempt(check) for name, check in checks}


def is_healthy(checks: Checks) -> bool:
    return all(verdict.status != "failed" for verdict in checks.values())


def show(checks: Checks, as_json: bool) -> None:
    if as_json:
        listed = [{"name": name, **dataclasses.asdict(verdict)} for name, verdict in checks.items()]
        print(json.dumps({"healthy": is_healthy(checks), "checks": listed}, indent=2))
        return
    for name, verdict in checks.items():
        head = f"{verdict.status:8} {name:14} "
        body = f"{verdict.finding}\nFix: {verdict.fix}" if verdict.fix else verdict.finding
        print(head + textwrap.indent(body, " " * len(head)).lstrip())
    print("\nnbdist works here." if is_healthy(checks) else "\nnbdist will not work here until the failures are fixed.")


def _attempt(check: Callable[[], Verdict]) -> Verdict:
    """One check that breaks must not hide the others."""
    try:
        return check()
    except Exception as error:
        finding = f"This could not be checked ({type(error).__name__}: {error})."
        if isinstance(error, ImportError):
            return Verdict("failed", finding, "Install nbdist again with pip, which brings what it needs.")
        return Verdict("warning", finding, "If the all_reduce passes, nothing is needed.")
