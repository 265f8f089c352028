"""Gives a replaced rank a survivor's imports, definitions and replicated variables."""

from __future__ import annotations

import ast
import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import internals
from nbdist._guard.models import finder
from nbdist._guard.models.adapters import ddp
from nbdist._guard.models.state import TrainingEntry, brief
from nbdist._guard.models.tensors import is_dtensor, is_sharded
from nbdist._protocol import recovering, training
from nbdist._protocol.recovering import GROUP, LITERAL, PROCESS, Refill, Refilled, Wanted
from nbdist._rank.recovering import process, reducers, sending, sketches
from nbdist._rank.recovering.units import Unit, Units, is_definition
from nbdist._transport import values

_HOOKS = "<hooks of parameters>"
_ENDS_IN_A_NAME = re.compile(r"(\.\w+|\['[^']*'\])$")


class _IsSharded(Exception):
    pass


def refill(request: Refill, units: Units, namespace: dict[str, Any], device: Any) -> Any:
    result = None
    if dist.get_rank() == request.source:
        result = _Source(request, units, namespace, device).give()
    elif dist.get_rank() == request.target:
        _take(request, namespace, device)
    ddp.reset_all()  # a model that is new to one rank must lay out its buckets as the others do
    return result


class _Source:
    def __init__(self, request: Refill, units: Units, namespace: dict[str, Any], device: Any) -> None:
        self._request = request
        self._units = units
        self._state = state = units.state
        self._namespace = namespace
        self._device = device
        self._lost: dict[str, str] = {}
        self._unsound: set[int] = set()
        self._borrowed: list[str] = []
        self._own: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._trained = {id(each) for entry in state.entries for each in entry.objects}
        self._forbidden = {id(module) for module in state.unsupported}

    def give(self) -> Refilled:
        request = self._request
        wanted = {name: each for name, each in request.wanted.items() if name in self._units.variables}
        every = [unit for name in wanted for unit in self._units.of(name)]
        for entry in self._state.entries:
            self._forbid_shards(entry)
        for unit in every:
            if reason := self._difference(unit, wanted[unit.name]):
                self._lost[unit.name + unit.path] = reason
                if issubclass(type(unit.value), torch.nn.Module):  # its optimizer would bring the weights after all
                    self._forbidden.update(map(id, unit.value.parameters()))
        for unit in (unit for unit in every if unit.name + unit.path not in self._lost):
            if reason := self._obstacle(unit, every):
                self._lost[unit.name + unit.path] = reason
            else:
                sketch = sketches.sketch(unit.value, skip=self._units.managed)
                own = wanted[unit.name].own
                self._own[unit.name] |= {
                    path: own[path] for p in sketch if (path := unit.path + p) in own and ".<" not in p
                }
        settings = process.read(request.wanted.get(PROCESS), request.same_host)
        sending.send_object((settings, self._own), request.target)
        with _without([unit for unit in every if unit.path and unit.name + unit.path in self._lost]):
            copied = self._send(wanted)
        kept = [path for path in self._borrowed if not any(finder.is_within(path, lost) for lost in self._lost)]
        return Refilled(copied, self._lost, tuple(dict.fromkeys(kept)), "torch" in settings.shared)

    def _send(self, wanted: Mapping[str, Wanted]) -> tuple[str, ...]:
        """Send the variables, and try again without each one that fails to pickle here or to load on the target."""
        while True:
            chosen = {name: self._units.variables[name] for name in wanted if name not in self._lost}
            try:
                parts = values.dump(chosen | self._hooks(), self._namespace, self._special, bring_globals=False)
            except values.Unpicklable as error:
                failed = error.name, _uncopyable(error)
            else:
                sending.send(parts, self._request.target)
                if (failed := sending.receive_object(self._request.target)) is None:
                    return tuple(chosen)
            self._lost.update([failed])

    def _hooks(self) -> dict[str, Any]:
        """Pickling drops a tensor's hooks."""
        parameters = (p for entry in self._state.entries for p in entry.bundle.parameters.values())
        found = [(p, p._backward_hooks or {}, p._post_accumulate_grad_hooks or {}) for p in parameters]
        hooked = [entry for entry in found if any(entry[1:]) and id(entry[0]) not in self._forbidden]
        return {_HOOKS: hooked} if hooked and _HOOKS not in self._lost else {}

    def _forbid_shards(self, entry: TrainingEntry) -> None:
        target = self._request.target
        weights = [piece for piece in entry.pieces if piece.key.kind in (training.WEIGHTS, training.FROZEN)]
        others = [piece for piece in weights if piece.key.peers and target not in piece.key.peers]
        shared = any(target in piece.key.peers for piece in weights)
        if entry.name in self._request.unsound:
            self._unsound.update(map(id, (*entry.objects, *entry.bundle.models)))
            self._forbidden.update(entry.bundle.parameters, self._unsound)
        elif (others and not shared) or any(map(is_sharded, entry.bundle.parameters.values())):
            self._forbidden.update(entry.bundle.parameters, map(id, entry.objects))
        elif others:
            self._borrowed.append(f"{entry.name}.<the parameters that DDP ignores>")
        self._forbidden.update(id(each) for each in entry.bundle.optimizers if is_sharded(each))

    def _difference(self, unit: Unit, wanted: Wanted) -> str:
        """Return why the ranks' values of this unit keep it from being copied, or "" if they do not."""
        if id(unit.value) in self._forbidden:
            return recovering.UNSOUND if id(unit.value) in self._unsound else recovering.SHARDED
        sketch = {unit.path + p: token for p, token in sketches.sketch(unit.value, skip=self._units.managed).items()}
        varied, changed, unknown = (sketch.keys() & each for each in (wanted.varied, wanted.changed, wanted.unknown))
        is_data = not unit.path and type(unit.value) in (*sketches.SCALARS, dict, list, tuple)
        for path in sketch.keys() & wanted.own.keys():
            is_group = GROUP in (wanted.own[path][0], sketch[path][0])
            if ".<" in path or not (is_group or (_ENDS_IN_A_NAME.search(path) and not is_data)):
                varied.add(path)
        if issubclass(type(unit.value), torch.nn.Module):
            weights = {path for path in sketch if sketch[path].startswith(sketches.PARAMETER)} | {unit.path}
            if varied & weights:
                return recovering.VARIES
            if unknown & weights - {unit.path} and not any(
                id(p) in self._units.managed for p in unit.value.parameters()
            ):
                return recovering.UNKNOWN
            self._borrowed += [unit.name + _shortened(path, unit.path) for path in varied]
        elif id(unit.value) in self._units.holders:
            # An object that holds a model, such as a framework's trainer, is worth copying even if parts differ.
            self._borrowed += [unit.name + _shortened(path, unit.path) for path in varied | changed]
        elif varied and not (unit.path and all(sketch[path].startswith(LITERAL) for path in varied)):
            return recovering.VARIES
        elif unknown and not (unit.path or is_definition(unit.value) or id(unit.value) in self._trained):
            return recovering.UNKNOWN
        elif (varied or changed or unknown) and id(unit.value) not in self._trained:
            self._borrowed.append(unit.name + unit.path)
        return ""

    def _obstacle(self, unit: Unit, every: Sequence[Unit]) -> str:
        """Return why the unit cannot be pickled, or "". The trial skips tensors, and objects that are split up."""
        homes = {id(each.home) for each in every if each.path}

        def stub(value: Any) -> Any:
            if not isinstance(value, type) and id(getattr(value, "__dict__", None)) in homes:
                return int, ()
            return self._special(value) or ((int, ()) if type(value) in (torch.Tensor, torch.nn.Parameter) else None)

        try:
            values.dump({"": unit.value}, self._namespace, stub, bring_globals=False)
        except values.Unpicklable as error:
            return recovering.SHARDED if isinstance(error.__cause__, _IsSharded) else _uncopyable(error)
        return ""

    def _special(self, value: Any) -> Any:
        if id(value) in self._forbidden or (is_dtensor(value) and is_sharded(value)):
            raise _IsSharded
        return reducers.for_another_rank(value, self._device)


def _take(request: Refill, namespace: dict[str, Any], device: Any) -> None:
    settings, own = sending.receive_object(request.source)
    process.apply(settings)
    while True:
        try:
            arrived = values.load(sending.receive(request.source), namespace, device)
            for name in arrived.keys() & own.keys():
                _put_back(arrived, name, own[name])
            break
        except values.Unloadable as error:
            sending.send_object((error.name, _uncopyable(error)), request.source)
    for parameter, before, after in arrived.pop(_HOOKS, ()):
        for hook in before.values():
            parameter.register_hook(hook)
        for hook in after.values():
            parameter.register_post_accumulate_grad_hook(hook)
    namespace.update(arrived)
    sending.send_object(None, request.source)


def _put_back(arrived: dict[str, Any], name: str, own: Mapping[str, str]) -> None:
    """Restore the small values that were this rank's own, such as a sampler's `rank`."""
    for path, token in own.items():
        try:
            value = (
                internals.c10d._resolve_process_group(token[1:]) if token[0] == GROUP else ast.literal_eval(token[1:])
            )
            finder.assign(arrived, name + path, value)
        except (AttributeError, LookupError):  # the object's own __getstate__ has left that part out
            continue
        except Exception as error:
            raise values.Unloadable(name, error) from error


@contextlib.contextmanager
def _without(units: Sequence[Unit]) -> Iterator[None]:
    """Take the units out of their dicts for a while, which is the only way to hide an item from the pickler."""
    homes = {id(unit.home): (unit.home, dict(unit.home)) for unit in units}
    try:
        for unit in units:
            unit.home.pop(unit.key, None)
        yield
    finally:
        for home, before in homes.values():
            home.clear()
            home.update(before)


def _uncopyable(error: Exception) -> str:
    return f"{recovering.UNCOPYABLE}: {brief(error.__cause__ or error)}"


def _shortened(path: str, start: str) -> str:
    """Cut the path at its first attribute after `start`, not counting the attributes of wrappers."""
    return start + ".".join(
        re.sub(r"\.(module|_orig_mod)\b", "", path.removeprefix(start)).partition(".<")[0].split(".")[:2]
    )
