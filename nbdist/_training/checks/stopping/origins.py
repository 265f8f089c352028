"""Follows a NaN back along the trail, and says where it began."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._diagnosis.warnings.base import some_of
from nbdist._protocol.training import quoted
from nbdist._training.checks.stopping.probes import MINUS_INF, NAN, flaw_of, tensors_in
from nbdist._training.checks.stopping.scenes import Scene
from nbdist._training.checks.stopping.trail import Call, Flawed, Trail
from nbdist._training.checks.subjects import Subjects

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
UNHARMED = "It has reached neither this rank's weights nor its optimizer."
RELOAD = "Unless %dist_recover finds a sound replica, use %dist_restore, or make the model and its optimizer again."


class Origin(NamedTuple):
    what: str
    """The start of a sentence, to which the rank and the step are added."""
    details: str
    scene: Scene
    time: float
    """When the NaN arose. An operation that was posted later cannot have brought it from a peer."""
    may_be_overflow: bool = True
    outlook: str = UNHARMED


class Origins:
    def __init__(self, trail: Trail, subjects: Subjects) -> None:
        self._trail = trail
        self._subjects = subjects

    def of_loss(self, flaw: str, calls: Sequence[Call], is_compiled: bool) -> Origin:
        """`calls` are the outermost ones that the loss was computed from."""
        if last := _last_bad(calls):
            return self.of_output(last, calls)
        scene = Scene()
        found = (entry for name, value in scene.users_variables().items() for entry in tensors_in(value, name))
        data = {
            path: own for path, tensor in found if tensor.ndim and not tensor.requires_grad and (own := flaw_of(tensor))
        }
        details = "No module gave a new NaN or inf." if calls else ""
        if held := [f"{quoted(path)} holds {own}" for path, own in data.items()]:
            details += f" Among the targets and other inputs, {some_of(held)}."
        else:
            details += " Look at the targets, and for a division by 0, log(0) or a mean of nothing."
        where = "in compiled code or after it" if is_compiled else "in the loss outside any module"
        details += " Run it without torch.compile to find the module." * is_compiled
        what = f"{flaw} arose in the forward pass, {where}"
        return Origin(what, details.strip(), scene, time.monotonic())

    def of_output(self, call: Call, outermost: Sequence[Call]) -> Origin:
        while True:
            while child := _last_bad(call.children):
                call = child
            if call.bad_input is None or _flawed_weights(call, NAN):
                return self._made_by(call)
            if isinstance(source := self._source(call, outermost), Origin):
                return source
            call = source

    def of_input(self, call: Call, outermost: Sequence[Call]) -> Origin:
        source = self._source(call, outermost)
        return source if isinstance(source, Origin) else self.of_output(source, outermost)

    def _source(self, call: Call, outermost: Sequence[Call]) -> Call | Origin:
        """Find the call that gave this one its bad input."""
        while True:
            given = call.bad_input
            assert given is not None
            siblings = call.parent.children if call.parent else outermost if given.is_computed else ()
            if earlier := _last_bad(each for each in siblings if each.ended <= call.began):
                return earlier
            if call.parent is None:
                frozen = (each for each in self._trail.without_a_graph if each.ended <= call.began)
                same = (each for each in frozen if each.bad_output and each.bad_output.identity == given.identity)
                return _last_bad(same) or self._given_to(call, given)
            if call.parent.bad_input is None:
                return self._given_to(call, given)
            call = call.parent

    def _given_to(self, call: Call, given: Flawed) -> Origin:
        scene, details = call.scene or Scene(), f"It is in {given.path}, of shape {list(given.identity[1])}."
        if call.parent is None and not given.is_computed:
            what = f"{given.flaw} came with the input of {self.name(call)}"
            return Origin(what, details, scene, call.began, may_be_overflow=given.flaw != NAN)
        where = f"of {self.name(call.parent)}, in its own code" if call.parent else "between modules,"
        what = f"{given.flaw} arose in the forward pass {where} before {self.name(call)}"
        return Origin(what, details, scene, call.began)

    def _made_by(self, call: Call) -> Origin:
        scene, name = call.scene or Scene(module=call.module()), self.name(call)
        ended = call.ended if call.bad_output else time.monotonic()
        if weights := _flawed_weights(call):
            what = f"{next(iter(weights.values()))} was already in the weights of {name} before its forward pass"
            return Origin(
                what, f"It is in {some_of(list(map(without_wrappers, weights)))}.", scene, ended, False, RELOAD
            )
        masks = [f"{each.path} held {each.flaw}" for each in call.inputs]
        details = f"Its {some_of(masks)}, which may be a mask." if masks else "What it was given was finite."
        if call.is_compiled:
            details += " It is compiled: run it without torch.compile to find the module inside."
        flaw = call.bad_output.flaw if call.bad_output else "NaN or inf"
        return Origin(f"{flaw} arose in the forward pass of {name}", details, scene, ended)

    def name(self, call: Call) -> str:
        root, module = call, call.module()
        while root.parent:
            root = root.parent
        if (model := root.module()) is None:
            return call.kind
        path = next((without_wrappers(path) for path, each in model.named_modules() if each is module), None)
        owner = quoted(self._subjects.of(model).name)
        if path:
            return f"module {quoted(path)} ({call.kind}) of {owner}"
        return owner if path == "" else f"{call.kind} in {owner}"


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _last_bad(calls: Iterable[Call]) -> Call | None:
    """An output with -inf is taken for a mask if other modules have gone on well after it."""
    for index, call in enumerate(reversed(list(calls))):
        if call.bad_output and (index == 0 or call.bad_output.flaw != MINUS_INF):
            return call
    return None


def _flawed_weights(call: Call, only: str = "") -> dict[str, str]:
    module: Any = call.module()
    named: Iterable[tuple[str, torch.Tensor]] = (
        module.named_parameters(recurse=not call.children) if module is not None else ()
    )
    flaws = {name: flaw_of(parameter) for name, parameter in named}
    return {name: flaw for name, flaw in flaws.items() if flaw not in ("", MINUS_INF) and only in ("", flaw)}
