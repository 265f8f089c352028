"""Follows a NaN back through the recorded calls of modules, and says where it began."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbdist._diagnosis.warnings.base import some_of
from nbdist._protocol.training import quoted
from nbdist._training.checks.naming import Namer, without_wrappers
from nbdist._training.checks.nan.module_calls import CallRecorder, FlawedTensor, ModuleCall
from nbdist._training.checks.nan.probes import MINUS_INF, NAN, flaw_of, tensors_in
from nbdist._training.checks.stopping.saved_stack import SavedStack

UNHARMED = "It has reached neither this rank's weights nor its optimizer."
RELOAD = "Unless %dist_recover finds a sound replica, use %dist_restore, or make the model and its optimizer again."


class Origin(NamedTuple):
    what: str
    """The start of a sentence, to which the step is added."""
    details: str
    stack: SavedStack
    time: float
    """When the NaN arose. An operation that was posted later cannot have brought it from a peer."""
    may_be_overflow: bool = True
    outlook: str = UNHARMED

    def with_detail(self, sentence: str) -> Origin:
        return self._replace(details=f"{self.details} {sentence}")


class OriginFinder:
    """In its methods, `outermost` holds the outermost calls that the flawed value was computed from."""

    def __init__(self, recorder: CallRecorder, namer: Namer) -> None:
        self._recorder = recorder
        self._namer = namer

    def of_loss(self, flaw: str, outermost: Sequence[ModuleCall], is_compiled: bool) -> Origin:
        last = _last_with_bad_output(outermost)
        if last is not None:
            return self.of_output(last, outermost)
        stack = SavedStack()
        sentences = []
        if outermost:
            sentences.append("No module gave a new NaN or inf.")
        flawed_data = _describe_flawed_data(stack)
        if flawed_data:
            sentences.append(f"Among the targets and other inputs, {some_of(flawed_data)}.")
        else:
            sentences.append("Look at the targets, and for a division by 0, log(0) or a mean of nothing.")
        where = "in the loss outside any module"
        if is_compiled:
            where = "in compiled code or after it"
            sentences.append("Run it without torch.compile to find the module.")
        return Origin(f"{flaw} arose in the forward pass, {where}", " ".join(sentences), stack, time.monotonic())

    def of_output(self, call: ModuleCall, outermost: Sequence[ModuleCall]) -> Origin:
        while True:
            while child := _last_with_bad_output(call.children):
                call = child
            if call.bad_input is None or NAN in _flaws_in_weights(call).values():
                return self._made_by(call)
            source = self._source_of_input(call, outermost)
            if isinstance(source, Origin):
                return source
            call = source

    def of_input(self, call: ModuleCall, outermost: Sequence[ModuleCall]) -> Origin:
        source = self._source_of_input(call, outermost)
        if isinstance(source, Origin):
            return source
        return self.of_output(source, outermost)

    def name(self, call: ModuleCall) -> str:
        """Name the call's module by its path in its model."""
        root = call
        while root.parent:
            root = root.parent
        model = root.module()
        if model is None:
            return call.class_name
        model_name = quoted(self._namer.subject_of(model).name)
        for path, module in model.named_modules():
            if module is call.module():
                shown = without_wrappers(path)
                return f"module {quoted(shown)} ({call.class_name}) of {model_name}" if shown else model_name
        return f"{call.class_name} in {model_name}"

    def _source_of_input(self, call: ModuleCall, outermost: Sequence[ModuleCall]) -> ModuleCall | Origin:
        """Find the call that gave this one its bad input. If no module did, that is the origin."""
        given = call.bad_input
        assert given is not None
        parent = call.parent
        siblings: Sequence[ModuleCall] = ()
        if parent is not None:
            siblings = parent.children
        elif given.is_computed:
            siblings = outermost
        earlier = _last_with_bad_output(each for each in siblings if each.ended <= call.began)
        if earlier is not None:
            return earlier
        if parent is None:
            return self._frozen_source_of(call, given) or self._given_to(call, given)
        if parent.bad_input is None:
            return self._given_to(call, given)
        return self._source_of_input(parent, outermost)

    def _frozen_source_of(self, call: ModuleCall, given: FlawedTensor) -> ModuleCall | None:
        """Find an earlier call without a graph whose output is this very tensor."""
        sources = []
        for each in self._recorder.without_a_graph:
            if each.ended <= call.began and each.bad_output and each.bad_output.is_same_tensor(given):
                sources.append(each)
        return _last_with_bad_output(sources)

    def _given_to(self, call: ModuleCall, given: FlawedTensor) -> Origin:
        stack = call.stack or SavedStack()
        details = f"It is in {given.path}, of shape {list(given.shape)}."
        if call.parent is None and not given.is_computed:
            what = f"{given.flaw} came with the input of {self.name(call)}"
            return Origin(what, details, stack, call.began, may_be_overflow=given.flaw != NAN)
        where = f"of {self.name(call.parent)}, in its own code" if call.parent else "between modules,"
        what = f"{given.flaw} arose in the forward pass {where} before {self.name(call)}"
        return Origin(what, details, stack, call.began)

    def _made_by(self, call: ModuleCall) -> Origin:
        stack = call.stack or SavedStack(module=call.module())
        name = self.name(call)
        ended = call.ended if call.bad_output else time.monotonic()
        in_weights = _flaws_in_weights(call)
        if in_weights:
            first_flaw = next(iter(in_weights.values()))
            what = f"{first_flaw} was already in the weights of {name} before its forward pass"
            details = f"It is in {some_of([without_wrappers(path) for path in in_weights])}."
            return Origin(what, details, stack, ended, may_be_overflow=False, outlook=RELOAD)
        masks = [f"{each.path} held {each.flaw}" for each in call.flawed_inputs]
        details = f"Its {some_of(masks)}, which may be a mask." if masks else "What it was given was finite."
        if call.is_compiled:
            details += " It is compiled: run it without torch.compile to find the module inside."
        flaw = call.bad_output.flaw if call.bad_output else "NaN or inf"
        return Origin(f"{flaw} arose in the forward pass of {name}", details, stack, ended)


def _last_with_bad_output(calls: Iterable[ModuleCall]) -> ModuleCall | None:
    """Find the last such call. An output with -inf is taken for a mask if other modules have gone on well after it."""
    for index, call in enumerate(reversed(list(calls))):
        if call.bad_output and (index == 0 or call.bad_output.flaw != MINUS_INF):
            return call
    return None


def _flaws_in_weights(call: ModuleCall) -> dict[str, str]:
    """Return NaN or inf for each parameter that holds it, by name. Those of children that were called are theirs."""
    module = call.module()
    if module is None:
        return {}
    flaws = {name: flaw_of(parameter) for name, parameter in module.named_parameters(recurse=not call.children)}
    return {name: flaw for name, flaw in flaws.items() if flaw not in ("", MINUS_INF)}


def _describe_flawed_data(stack: SavedStack) -> list[str]:
    """Say which of the user's variables hold a flaw, other than scalars and what is computed from weights."""
    descriptions = []
    for name, value in stack.users_variables().items():
        for path, tensor in tensors_in(value, name):
            if tensor.ndim == 0 or tensor.requires_grad:
                continue
            flaw = flaw_of(tensor)
            if flaw:
                descriptions.append(f"{quoted(path)} holds {flaw}")
    return descriptions
