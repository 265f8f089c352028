"""Moves variables between the notebook and the ranks. Nothing is assigned anywhere until all of it has arrived."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbdist._errors import OptionError, error_for
from nbdist._launch.client import Call
from nbdist._protocol import requests as rq
from nbdist._protocol import values
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import RankState, Report
from nbdist._session.cell import run_cell
from nbdist._session.job import Job
from nbdist._session.pool import Pool
from nbdist._session.readiness import require_ready

_CHUNK_BYTES = 16 << 20
_CHUNKS_IN_FLIGHT = 3
_RANKS_AT_ONCE = 4  # the controller holds a copy for each


class Transfer:
    def __init__(self, pool: Pool, job: Job[Any], namespace: dict[str, Any]) -> None:
        self._pool = pool
        self._job = job
        self._namespace = namespace

    def push(self, variables: Mapping[str, Any], ranks: Sequence[int], scatter: bool) -> None:
        if scatter:
            shares = {name: _split(name, value, len(ranks)) for name, value in variables.items()}
            parcels = [([rank], self._dump({n: s[i] for n, s in shares.items()})) for i, rank in enumerate(ranks)]
        else:
            parts = self._dump(variables)
            parcels = [(list(ranks[i : i + _RANKS_AT_ONCE]), parts) for i in range(0, len(ranks), _RANKS_AT_ONCE)]
        self._ready(ranks)
        self._deliver(f"push {', '.join(variables)}", parcels, between_ranks=False)

    def push_from(self, source: int, names: Sequence[str], ranks: Sequence[int]) -> tuple[str, ...]:
        """Returns the names that were copied, which include a model's optimizers."""
        self._ready(range(len(self._pool.members)))
        what = f"push {', '.join(names)}"
        try:
            parcel: rq.Parcel = self._ask(what, [source], rq.Pack(tuple(names), for_rank=True))[source].value
            parts = self._fetch(what, source, parcel)
        finally:
            self._pool.tell([self._pool.members[source]], rq.Settle(commit=False))
        self._deliver(what, [([rank], parts) for rank in ranks if rank != source], between_ranks=True)
        return parcel.names

    def pull(self, names: Sequence[str], ranks: Sequence[int]) -> list[dict[str, Any]]:
        pool, what = self._pool, f"pull {', '.join(names)}"
        self._ready(ranks)
        try:
            parcels = {rank: call.value for rank, call in self._ask(what, ranks, rq.Pack(tuple(names))).items()}
            if any(parcel.needs_every_rank for parcel in parcels.values()):
                run_cell(pool, self._job, rq.Pack(tuple(names), collective=True), range(len(pool.members)))
                parcels = {member.rank: member.ended.value for member in pool.members if member.ended}
            return [self._load(what, rank, self._fetch(what, rank, parcels[rank])) for rank in ranks]
        finally:
            pool.tell(pool.members, rq.Settle(commit=False))

    def _ready(self, ranks: Sequence[int]) -> None:
        require_ready(self._pool, self._job, ranks)

    def _dump(self, variables: Mapping[str, Any]) -> list[memoryview]:
        try:
            return values.dump(variables, self._namespace)
        except values.Unpicklable as error:
            raise OptionError(f"in the notebook, {error}. Nothing was changed") from None

    def _load(self, what: str, rank: int, parts: Sequence[Any]) -> dict[str, Any]:
        try:
            return values.load(parts, self._namespace, "cpu")
        except Exception as error:
            raise self._failure(
                what, [rank], f"the notebook cannot unpickle it ({type(error).__name__}: {error})"
            ) from None

    def _deliver(self, what: str, parcels: Sequence[tuple[list[int], Sequence[Any]]], between_ranks: bool) -> None:
        pool, ranks = self._pool, [rank for some, _ in parcels for rank in some]
        try:
            for done, (some, parts) in enumerate(parcels):
                pool.listener.progress(f"Sending {_size(sum(map(len, parts)))}: {done} of {len(parcels)} done…")
                self._ask(what, some, rq.Unpack(in_place=between_ranks), parts)
        except BaseException:
            pool.tell((pool.members[rank] for rank in ranks), rq.Settle(commit=False))
            raise
        # A DDP model that is new to one rank must lay out its buckets as the others do.
        self._ask(what, range(len(pool.members)) if between_ranks else ranks, rq.Settle(True, reset_ddp=between_ranks))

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
            self._check(what, ranks)
        if refusals := {rank: call.value.message for rank, call in calls.items() if isinstance(call.value, rq.Refusal)}:
            first = next(iter(refusals.values()))
            raise self._failure(what, [rank for rank, message in refusals.items() if message == first], first)
        return calls

    def _check(self, what: str, ranks: Sequence[int]) -> None:
        pool = self._pool
        self._job.check()
        if pool.lost_hosts or any(pool.members[rank].death for rank in ranks):
            self._ready(ranks)
        if stopped := [rank for rank in ranks if pool.members[rank].stopped_since]:
            raise self._failure(what, stopped, "the process is stopped. Continue it, or use %dist_restart")
        if pool.restarts and not pool.needs_healing:
            raise self._failure(what, list(ranks), f"the pool's {pool.restarts[0].name} was restarted. Try again")

    def _failure(self, what: str, ranks: list[int], reason: str) -> Exception:
        states = [RankState(m.rank, "failed" if m.rank in ranks else m.state) for m in self._pool.members]
        return error_for(
            Report(
                "error",
                ranks,
                f"cannot {what}: on {name_ranks(ranks)}, {reason}.",
                states,
                pool=["Nothing was changed."],
            )
        )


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
