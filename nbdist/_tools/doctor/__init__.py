"""Checks a machine. Each problem comes with its fix."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections.abc import Callable, Sequence

from nbdist._launch.options import Options
from nbdist._tools.doctor import machine, patches, pools, software, trial
from nbdist._tools.doctor.verdict import Verdict

__all__ = ["Options", "examine", "is_healthy", "show"]


@dataclasses.dataclass(frozen=True)
class Examination:
    checks: dict[str, Verdict]
    registries: Sequence[patches.Registry]


def examine(options: Options) -> Examination:
    registries: list[patches.Registry] = []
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
        ("patches", lambda: patches.verdict(registries)),
    )
    return Examination({name: _attempt(check) for name, check in checks}, registries)


def is_healthy(examination: Examination) -> bool:
    return all(verdict.status != "failed" for verdict in examination.checks.values())


def show(examination: Examination, as_json: bool) -> None:
    if as_json:
        listed = [{"name": name, **dataclasses.asdict(verdict)} for name, verdict in examination.checks.items()]
        table = patches.as_data(examination.registries)
        print(json.dumps({"healthy": is_healthy(examination), "checks": listed, "patches": table}, indent=2))
        return
    print(patches.as_text(examination.registries), end="\n\n")  # first, so that the verdicts stay in view
    for name, verdict in examination.checks.items():
        head = f"{verdict.status:8} {name:14} "
        body = f"{verdict.finding}\nFix: {verdict.fix}" if verdict.fix else verdict.finding
        print(head + textwrap.indent(body, " " * len(head)).lstrip())
    if is_healthy(examination):
        print("\nnbdist works here.")
    else:
        print("\nnbdist will not work here until the failures are fixed.")


def _attempt(check: Callable[[], Verdict]) -> Verdict:
    """One check that breaks must not hide the others."""
    try:
        return check()
    except Exception as error:
        finding = f"This could not be checked ({type(error).__name__}: {error})."
        if isinstance(error, ImportError):
            return Verdict("failed", finding, "Install nbdist again with pip, which brings what it needs.")
        return Verdict("warning", finding, "If the all_reduce passes, nothing is needed.")
