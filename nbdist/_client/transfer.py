"""Moves variables between the notebook and the ranks. A transfer takes effect everywhere or nowhere."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from nbdist._client import moved_globals
from nbdist._client.cell import run_cell
from nbdist._client.job import Job, Stopped
from nbdist._client.pool import Pool
from nbdist._client.readiness import require_ready
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._launch.client import Call
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import RankState, Report
from nbdist._transport import namespaces, values

_CHUNK_BYTES = 16 << 20
_CHUNKS_IN_FLIGHT = 3
_RANKS_AT_ONCE = 4  # the controller holds a copy for each
_UNDO_TIMEOUT_SECONDS = 5.0
_UNCHANGED = "Nothing was changed."


class _RankLost(Exception):
    """Carries the news out of `Pool.wait`, since healing must not begin while that holds the pool's lock."""


class Transfer:
    def __init__(self, pool: Pool, job: Job[Any], namespace: dict[str, Any]) -> None:
        self._pool = pool
        self._job = job
        self._namespace = namespace
        self._not_undone: list[int] = []

    def push(self, variables: Mapping[str, Any], ranks: Sequence[int], scatter: bool) -> None:
        what, contents = f"push {', '.join(variables)}", [(list(ranks), variables)]
        if scatter:
            shares = {name: _split(name, value, len(ranks)) for name, value in variables.items()}
            contents = [([rank], {n: s[i] for n, s in shares.items()}) for i, rank in enumerate(ranks)]
        parcels = [(some, self._pack(content, None)) for some, content in contents]
        with self._transaction(what, ranks):
            notes = []
            if any(packed.used for _, packed in parcels):
                parcels.clear()  # only now is it known that code moves, which needs its globals
                own = self._own_variables(what, ranks)
                whole = {name for name in variables if self._namespace.get(name) is variables[name] and not scatter}
                staying = moved_globals.not_needed(own).union(variables) - whole
                parcels = [(some, self._pack(content, staying)) for some, content in contents]
                used = namespaces.signatures({n: v for _, packed in parcels for n, v in packed.used.items()})
                notes = moved_globals.kept_note({n: mark for n, mark in used.items() if n not in variables}, own)
            self._send(what, [(some, packed.parts) for some, packed in parcels], between_ranks=False)
            self._commit(what, ranks, between_ranks=False)
        self._tell_user(notes)

    def push_from(self, source: int, names: Sequence[str], ranks: Sequence[int]) -> tuple[str, ...]:
        """Returns the names that were copied, which include a model's optimizers."""
        what, everyone = f"push {', '.join(names)}", range(len(self._pool.members))
        receivers = [rank for rank in ranks if rank != source]
        with self._transaction(what, everyone):
            known = self._own_variables(what, everyone)
            own = {rank: known[rank] for rank in receivers or [source]}
            request = rq.Pack(tuple(names), for_rank=True, not_needed=moved_globals.not_needed(own))
            parcel: rq.Parcel = self._ask(what, [source], request)[source].value
            parts = self._fetch(what, source, parcel)
            self._pool.tell([self._pool.members[source]], rq.Settle(commit=False))
            self._send(what, [([rank], parts) for rank in receivers], between_ranks=True)
            self._commit(what, everyone, between_ranks=True)
        # Ranks have run the same cells, so it is no news that a receiver has its own globals.
        self._tell_user(moved_globals.lacking_note(parcel, own))
        return parcel.names

    def pull(self, names: Sequence[str], ranks: Sequence[int]) -> list[dict[str, Any]]:
        pool, what = self._pool, f"pull {', '.join(names)}"
        own = frozenset(namespaces.own_variables(self._namespace))
        request = rq.Pack(tuple(names), not_needed=own, checksums=len(ranks) > 1)
        with self._transaction(what, ranks):
            parcels = {rank: call.value for rank, call in self._ask(what, ranks, request).items()}
            if any(parcel.needs_every_rank for parcel in parcels.values()):
                try:
                    run_cell(pool, self._job, dataclasses.replace(request, collective=True), range(len(pool.members)))
                    parcels = {member.rank: member.ended.value for member in pool.members if member.ended}
                finally:
                    pool.tell((member for member in pool.members if member.rank not in ranks), rq.Settle(commit=False))
            apart = moved_globals.kept_apart([parcels[rank] for rank in ranks])
            arrivals = [self._load(what, rank, self._fetch(what, rank, parcels[rank]), own, apart) for rank in ranks]
        self._take_in(arrivals[0], ranks)
        return [arrival.values for arrival in arrivals]

    @contextlib.contextmanager
    def _transaction(self, what: str, ranks: Sequence[int]) -> Iterator[None]:
        pool = self._pool
        require_ready(pool, self._job, ranks)
        try:
            try:
                yield
            except _RankLost:
                require_ready(pool, self._job, ranks)
                raise self._failure(what, list(ranks), "the connection was lost for a while. Try again") from None
        except DistributedError as error:
            if self._not_undone:
                notes = [note for note in error.report.pool if note != _UNCHANGED]
                raise error_for(dataclasses.replace(error.report, pool=[*notes, self._doubt()])) from None
            raise
        except Stopped:
            self._tell_user([self._doubt()] if self._not_undone else [])
            raise
        finally:
            pool.tell((pool.members[rank] for rank in ranks), rq.Settle(commit=False))

    def _pack(self, variables: Mapping[str, Any], staying: frozenset[str] | None) -> values.Packed:
        try:
            return values.pack(variables, self._namespace, None, staying)
        except values.Unpicklable as error:
            raise OptionError(f"in the notebook, {error}. Nothing was changed") from None

    def _own_variables(self, what: str, ranks: Sequence[int]) -> dict[int, moved_globals.Signatures]:
        return {rank: call.value.own for rank, call in self._ask(what, ranks, rq.Pack(())).items()}

    def _load(self, what: str, rank: int, parts: Sequence[Any], own: frozenset[str], apart: set[str]) -> values.Arrival:
        scope = values.Scope(self._namespace, apart, functools.partial(namespaces.is_bound, self._namespace))
        try:
            return values.unpack(parts, self._namespace, "cpu", own.__contains__, scope)
        except values.Unloadable as error:
            raise self._failure(what, [rank], f"the value is of no use to the notebook: {error}") from None

    def _take_in(self, arrival: values.Arrival, ranks: Sequence[int]) -> None:
        """The globals that came along. The caller assigns the values, if anyone does."""
        before = set(self._namespace)
        with contextlib.ExitStack() as undo:
            namespaces.update_classes(arrival, arrival.values.values() if len(ranks) == 1 else (), undo)
            fresh = namespaces.assign(dataclasses.replace(arrival, values={}), self._namespace, undo)
            undo.pop_all()
        if names := [name for name in fresh if not isinstance(arrival.brought[name], ModuleType)]:
            self._tell_user([moved_globals.pull_note(names, [name for name in names if name in before], ranks)])

    def _send(self, what: str, parcels: Sequence[tuple[list[int], Sequence[Any]]], between_ranks: bool) -> None:
        batches = [
            (ranks[i : i + _RANKS_AT_ONCE], parts)
            for ranks, parts in parcels
            for i in range(0, len(ranks), _RANKS_AT_ONCE)
        ]
        for done, (ranks, parts) in enumerate(batches):
            self._pool.listener.progress(f"Sending {_size(sum(map(len, parts)))}: {done} of {len(batches)} done…")
            self._ask(what, ranks, rq.Unpack(in_place=between_ranks), parts)

    def _commit(self, what: str, ranks: Sequence[int], between_ranks: bool) -> None:
        self._check(what, ranks)
        try:
            # A DDP model that is new to one rank must lay out its buckets as the others do.
            self._ask(what, ranks, rq.Settle(commit=True, reset_ddp=between_ranks))
        except BaseException:
            # A rank takes requests in order, so one that is slow or stopped still undoes its commit in the end.
            members = [self._pool.members[rank] for rank in ranks]
            request = rq.Settle(commit=False, reset_ddp=between_ranks, undo=True)
            calls = self._pool.ask(members, request, _UNDO_TIMEOUT_SECONDS)
            undone = {rank for rank, call in calls.items() if not isinstance(call.value, rq.Refusal)}
            self._not_undone = [member.rank for member in members if member.rank not in undone and not member.death]
            raise

    def _doubt(self) -> str:
        ranks = sentence(name_ranks(self._not_undone, "has", "have"))
        return f"{ranks} not confirmed that the old values are back. Push again before you use them."

    def _tell_user(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._pool.listener.note(note)

    def _fetch(self, what: str, rank: int, parcel: rq.Parcel) -> list[bytearray]:
        """In chunks, straight into the memory that the tensors will keep."""
        pool, member = self._pool, self._pool.members[rank]
        parts, arrived = [bytearray(size) for size in parcel.sizes], 0
        chunks = collections.deque(_chunks(parcel.sizes))
        flying: collections.deque[tuple[rq.Fetch, Call]] = collections.deque()
        try:
            while chunks or flying:
                while chunks and len(flying) < _CHUNKS_IN_FLIGHT:
                    flying.append((chunks[0], pool.client.send(member.identity, chunks.popleft())))
                self._job.check()
                pool.wait(lambda: flying[0][1].done, None, lambda: self._check(what, [rank]))
                request, call = flying.popleft()
                for (part, offset, length), data in zip(request.pieces, call.buffers, strict=True):
                    memoryview(parts[part])[offset : offset + length] = data
                    arrived += length
                pool.listener.progress(f"Receiving from rank {rank}: {_size(arrived)} of {_size(sum(parcel.sizes))}…")
        finally:
            for _, call in flying:
                pool.client.forget(call)
        return parts

    def _ask(self, what: str, ranks: Sequence[int], request: object, parts: Sequence[Any] = ()) -> dict[int, Call]:
        members = [self._pool.members[rank] for rank in ranks]
        calls = self._pool.ask(members, request, None, lambda: self._check(what, ranks), parts)
        if len(calls) < len(members):
            raise _RankLost
        if refusals := {rank: call.value.message for rank, call in calls.items() if isinstance(call.value, rq.Refusal)}:
            first = next(iter(refusals.values()))
            raise self._failure(what, [rank for rank, message in refusals.items() if message == first], first)
        return calls

    def _check(self, what: str, ranks: Sequence[int]) -> None:
        pool = self._pool
        self._job.check()
        if pool.hosts[0].lost or any(pool.members[rank].death or pool.members[rank].host.lost for rank in ranks):
            raise _RankLost
        if stopped := [rank for rank in ranks if pool.members[rank].stopped_since]:
            raise self._failure(what, stopped, "the process is stopped. Continue it, or use %dist_restart")
        if pool.restarts and not pool.needs_healing:
            raise self._failure(what, list(ranks), f"the pool's {pool.restarts[0].name} was restarted. Try again")

    def _failure(self, what: str, ranks: list[int], reason: str) -> Exception:
        states = [RankState(m.rank, "failed" if m.rank in ranks else m.state) for m in self._pool.members]
        summary = f"cannot {what}: on {name_ranks(ranks)}, {reason}."
        return error_for(Report("error", ranks, summary, states, pool=[_UNCHANGED]))


def _chunks(sizes: Sequence[int]) -> Iterator[rq.Fetch]:
    pieces, room = list[tuple[int, int, int]](), _CHUNK_BYTES
    for part, size in enumerate(sizes):
        offset = 0
        while offset < size:
            length = min(room, size - offset)
            pieces.append((part, offset, length))
            offset, room = offset + length, room - length
            if not room:
                yield rq.Fetch(tuple(pieces))
                pieces, room = [], _CHUNK_BYTES
    if pieces:
        yield rq.Fetch(tuple(pieces))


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


def _size(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"
