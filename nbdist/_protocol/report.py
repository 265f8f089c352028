"""The Report. Saved notebooks hold its JSON, so fields may be added but never changed: see docs/reference.md."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal, TypeVar

from nbdist._protocol.facts import Curve, Frame, Memory, TensorInfo, with_context
from nbdist._protocol.message import message
from nbdist._protocol.profile_report import Bottleneck, FunctionTime, Profile, RankTimes, StepTimes
from nbdist._protocol.state import State

MIME_TYPE = "application/vnd.nbdist.report+json"
VERSION = 1

HealthyKind = Literal["running", "waiting", "ok"]
FaultKind = Literal[
    "error", "died", "missing", "deadlock", "mismatch", "frozen", "interrupted", "timeout", "startup", "differs"
]
Kind = HealthyKind | FaultKind
HEALTHY_KINDS: tuple[Kind, ...] = ("running", "waiting", "ok")
Phase = Literal["forward", "loss", "backward", "gradient"]

PATH_END = 3
_BEFORE_ARGUMENTS = "   "

_T = TypeVar("_T")


@message
class RankState:
    rank: int
    state: State
    steps: int = 0
    """The optimizer steps that it has taken in the cell."""
    steps_per_second: float | None = None
    """The rate over the last few seconds."""


@message
class Step:
    """One of a rank's last operations."""

    channel: str
    seq: int
    title: str
    detail: str = ""
    place: str = ""


@message
class Row:
    """Ranks that are in the same state at the same place."""

    ranks: list[int]
    state: State
    doing: str = field(init=False)
    """`activity`, `context` and `arguments` as one text."""
    site: Frame | None = None
    waits_for: list[int] = field(default_factory=list)
    stack: list[Frame] = field(default_factory=list)
    history: list[Step] = field(default_factory=list)
    activity: str = ""
    """The ranks' operation, such as `all_reduce #3`, or else how they ended."""
    context: str = ""
    """The operation's issuer, group and tag."""
    arguments: str = ""
    """The operation's arguments, if the ranks disagree on it."""
    path: list[Frame] = field(default_factory=list)
    """The frames from where these ranks part from the others, if `site` does not show that, as inside a framework."""
    path_gap: int = 0
    """The number of frames that a long `path` leaves out, before its last `PATH_END` frames."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "doing", _BEFORE_ARGUMENTS.join(filter(None, [self.title, self.arguments])))

    @property
    def title(self) -> str:
        return with_context(self.activity, self.context)


@message
class Cause:
    """An exception or a death, once for all the ranks that share it."""

    ranks: list[int]
    title: str
    frames: list[Frame] = field(default_factory=list)
    text: str = ""
    """The rest of a long message, or a dead rank's last words."""
    tensors: list[TensorInfo] = field(default_factory=list)
    healthy_rank: int | None = None
    healthy_tensors: list[TensorInfo] = field(default_factory=list)
    earlier: Cause | None = None
    """The exception from which this one was raised."""


@message
class TrainingWarning:
    """A mistake that raises nothing. Its text begins with the finding, and has paragraphs for evidence and fix."""

    code: str
    ranks: list[int]
    text: str
    is_repeat: bool = False
    """An earlier cell has had it in full, so one line is shown."""


@message
class Difference:
    """A place where a parallel step differs from one process's. Errors are norms, relative to the reference's."""

    name: str
    """The module or parameter, as the unwrapped model names it. It is empty for the loss, and for the model itself."""
    phase: Phase
    error: float
    tolerance: float
    factor: float | None = None
    """The parallel step's values over the reference's, if that is a constant."""


@message
class LayerError:
    phase: str
    error: float
    tolerance: float


@message
class Layer:
    """A row in the table of `%dist_verify`. If it stands for several like layers, it has their worst errors."""

    name: str
    errors: list[LayerError]
    is_cause: bool = False
    follows: bool = False


@message
class Report:
    """What happened to a cell: the finding, the evidence, the fix, and the state of the pool."""

    kind: Kind
    blame: list[int]
    summary: str
    ranks: list[RankState] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    casualties: str = ""
    advice: list[str] = field(default_factory=list)
    pool: list[str] = field(default_factory=list)
    hosts: dict[str, list[int]] = field(default_factory=dict)
    seconds: float = 0.0
    version: int = VERSION
    commands: list[str] = field(default_factory=list)
    """The commands that the report advises, ready to run in order."""
    curves: list[Curve] = field(default_factory=list)
    """The curves of `--watch`, one for each expression and rank."""
    warnings: list[TrainingWarning] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    """Where the memory had gone on the ranks that ran out of it."""
    bottlenecks: list[Bottleneck] = field(default_factory=list)
    """What a profile has found, the largest gain first."""
    profile: Profile | None = None
    differences: list[Difference] = field(default_factory=list)
    """What `%dist_verify` has found, the cause first."""
    layers: list[Layer] = field(default_factory=list)
    urgent: list[str] = field(default_factory=list)
    """The sentences of `pool` that tell of damage, or ask something of the user. The others are routine."""

    @property
    def routine_notes(self) -> list[str]:
        return [note for note in self.pool if note not in self.urgent]

    @property
    def urgent_notes(self) -> list[str]:
        return [note for note in self.pool if note in self.urgent]

    @property
    def is_fault(self) -> bool:
        return self.kind not in HEALTHY_KINDS

    @property
    def has_remarks(self) -> bool:
        """Whether the report is worth showing even if the cell has passed."""
        return bool(self.pool or self.curves or self.warnings or self.profile)

    @property
    def error_name(self) -> str:
        """The name of the exception that carries a fault of this kind."""
        names = {"error": "RankError", "died": "RankDiedError", "startup": "StartupError"}
        return {**names, "interrupted": "Interrupted", "differs": "VerificationError"}.get(self.kind, "HangError")

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for entry in (*data["ranks"], *data["rows"]):
            entry["state"] = str(entry["state"])
        for entry in data["ranks"]:
            if not entry["steps"]:  # with a thousand ranks, these defaults would take 60 kB of a saved notebook
                del entry["steps"], entry["steps_per_second"]
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Report:
        """Read a stored report. Fields that this release does not know are ignored."""
        if data.get("version", VERSION) > VERSION:
            raise ValueError(f"this report has format version {data['version']}: upgrade nbdist to read it")
        return _build(cls, data)


def advice_on_shortages(said: str) -> list[str]:
    fixes = {
        "No space left on device": "The temporary folder is full. Free some space, or set TMPDIR to another folder.",
        "Too many open files": "Close some files, or raise `ulimit -n`.",
    }
    return [fix for sign, fix in fixes.items() if sign in said]


_NESTED: dict[tuple[type, str], type] = {
    (Report, "ranks"): RankState,
    (Report, "rows"): Row,
    (Report, "causes"): Cause,
    (Report, "warnings"): TrainingWarning,
    (Report, "curves"): Curve,
    (Report, "memory"): Memory,
    (Report, "bottlenecks"): Bottleneck,
    (Report, "profile"): Profile,
    (Profile, "by_rank"): RankTimes,
    (Profile, "by_step"): StepTimes,
    (Profile, "functions"): FunctionTime,
    (Report, "differences"): Difference,
    (Report, "layers"): Layer,
    (Layer, "errors"): LayerError,
    (Row, "site"): Frame,
    (Row, "stack"): Frame,
    (Row, "path"): Frame,
    (Row, "history"): Step,
    (Cause, "frames"): Frame,
    (Cause, "tensors"): TensorInfo,
    (Cause, "healthy_tensors"): TensorInfo,
    (Cause, "earlier"): Cause,
}


def _build(cls: type[_T], data: Mapping[str, Any]) -> _T:
    values = {name: value for name, value in data.items() if name in cls.__annotations__}
    if cls is Row:
        values = {**_parts_of_doing(values.pop("doing", "")), **values}
    if cls in (Row, RankState):
        with contextlib.suppress(ValueError):  # a state that a later release has added stays a plain string
            values["state"] = State(values["state"])
    for name, value in values.items():
        inner = _NESTED.get((cls, name))
        if inner and value is not None:
            values[name] = [_build(inner, item) for item in value] if isinstance(value, list) else _build(inner, value)
    return cls(**values)


def _parts_of_doing(doing: str) -> dict[str, str]:
    """Recover a row's fields for a report that was stored with `doing` alone."""
    title, _, arguments = doing.partition(_BEFORE_ARGUMENTS)
    match = re.fullmatch(r"(.+?) \((.+)\)", title)
    activity, context = match.groups() if match else (title, "")
    return {"activity": activity, "context": context, "arguments": arguments}
