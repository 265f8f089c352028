"""The client's half of a transfer: it pickles and unpickles the values, and the coordinator moves them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from nbdist._errors import OptionError, error_for
from nbdist._protocol import clients, moved_globals
from nbdist._protocol.report import RankState
from nbdist._protocol.transfers import Parcel, failure_report, fill
from nbdist._transport import namespaces, values
from nbdist._transport.buffers import new_buffer


def prepare_push(
    variables: Mapping[str, Any],
    ranks: Sequence[int],
    scatter: bool,
    namespace: dict[str, Any],
    run: Callable[[clients.JobRequest], Any],
) -> tuple[clients.Push, list[str]]:
    """The request, and what to tell the user once it has succeeded. `run` runs a job on the pool."""
    contents = [(list(ranks), variables)]
    notes = []
    if scatter:
        shares = {name: _split(name, value, len(ranks)) for name, value in variables.items()}
        contents = [([rank], {n: s[i] for n, s in shares.items()}) for i, rank in enumerate(ranks)]
    parcels = [(some, _pack(content, namespace, None)) for some, content in contents]
    if any(packed.used for _, packed in parcels):
        parcels.clear()  # the values hold code, so pack them again with the globals that it needs
        own = run(clients.ListOwnVariables(tuple(variables), tuple(ranks)))
        whole = {name for name in variables if namespace.get(name) is variables[name] and not scatter}
        staying = moved_globals.not_needed(own).union(variables) - whole
        parcels = [(some, _pack(content, namespace, staying)) for some, content in contents]
        used = namespaces.signatures({n: v for _, packed in parcels for n, v in packed.used.items()})
        notes = moved_globals.kept_note({n: mark for n, mark in used.items() if n not in variables}, own)
    return clients.Push(tuple(variables), tuple(ranks), [(some, packed.parts) for some, packed in parcels]), notes


class Pull:
    def __init__(self, names: Sequence[str], ranks: Sequence[int], namespace: dict[str, Any]) -> None:
        self.request = clients.Pull(tuple(names), tuple(ranks), frozenset(namespaces.own_variables(namespace)))
        self._namespace = namespace
        self._parcels: Mapping[int, Parcel] = {}
        self._parts: dict[int, list[Any]] = {}
        self._bytes_missing: int | None = None

    def on_data(self, body: object) -> None:
        if isinstance(body, clients.Packed):
            self._parcels = body.parcels
            self._bytes_missing = sum(sum(parcel.sizes) for parcel in body.parcels.values())
        elif isinstance(body, clients.Chunk) and self._bytes_missing:
            if body.rank not in self._parts:
                self._parts[body.rank] = [new_buffer(size) for size in self._parcels[body.rank].sizes]
            fill(self._parts[body.rank], body.request, body.buffers)
            self._bytes_missing -= sum(map(len, body.buffers))

    def load(self, states: Sequence[RankState], note: Callable[[str], None]) -> list[dict[str, Any]]:
        if self._bytes_missing != 0:
            raise OptionError("the connection to the pool was lost during the pull. Run it again")
        ranks = self.request.ranks
        apart = moved_globals.kept_apart([self._parcels[rank] for rank in ranks])
        arrivals = [self._unpack(rank, apart, states) for rank in ranks]
        self._assign_globals(arrivals[0], note)
        return [arrival.values for arrival in arrivals]

    def _unpack(self, rank: int, apart: set[str], states: Sequence[RankState]) -> values.Arrival:
        namespace = self._namespace
        scope = values.Scope(namespace, apart, functools.partial(namespaces.is_bound, namespace))
        try:
            return values.unpack(self._parts.pop(rank), namespace, "cpu", self.request.not_needed.__contains__, scope)
        except values.Unloadable as error:
            what = f"pull {', '.join(self.request.names)}"
            reason = f"the value is of no use to the notebook: {error}"
            raise error_for(failure_report(what, [rank], reason, states)) from None

    def _assign_globals(self, arrival: values.Arrival, note: Callable[[str], None]) -> None:
        """Assign the globals that came with pulled code. Assigning the values themselves is up to the caller."""
        before = set(self._namespace)
        ranks = self.request.ranks
        with contextlib.ExitStack() as undo:
            namespaces.update_classes(arrival, arrival.values.values() if len(ranks) == 1 else (), undo)
            fresh = namespaces.assign(dataclasses.replace(arrival, values={}), self._namespace, undo)
            undo.pop_all()
        if names := [name for name in fresh if not isinstance(arrival.brought[name], ModuleType)]:
            note(moved_globals.pull_note(names, [name for name in names if name in before], ranks))


def _pack(variables: Mapping[str, Any], namespace: dict[str, Any], staying: frozenset[str] | None) -> values.Packed:
    try:
        return values.pack(variables, namespace, None, staying)
    except values.Unpicklable as error:
        raise OptionError(f"in the notebook, {error}. Nothing was changed") from None


def _split(name: str, value: Any, count: int) -> list[Any]:
    """The first shares are one longer where it does not divide, as with `torch.tensor_split`."""
    try:
        size, extra = divmod(len(value), count)
        bounds = [index * size + min(index, extra) for index in range(count + 1)]
        return [value[start:stop] for start, stop in itertools.pairwise(bounds)]
    except (TypeError, KeyError) as error:
        raise OptionError(
            f"cannot scatter `{name}`: it needs a length and slices, as a tensor or a list has"
        ) from error
