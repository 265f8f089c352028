"""Moves pickled variables between a client and the ranks. A transfer takes effect everywhere or nowhere."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from nbdist._coordinator import sharing
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.host_reports import states
from nbdist._coordinator.job import Job, Stopped
from nbdist._coordinator.loop import PendingReply
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import require_ready
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._protocol import clients, moved_globals
from nbdist._protocol import requests as rq
from nbdist._protocol.message import unknown
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.transfers import UNCHANGED, failure_report, fill

_CHUNK_BYTES = 16 << 20
_CHUNKS_IN_FLIGHT = 3
_CHUNKS_AHEAD_OF_A_HELD_CELL = 12  # the server hangs up on a client that is 16 behind
_SECONDS_FOR_A_CHUNK = 10.0
"""A pull that holds a running cell is given up if the client takes longer over a chunk, as a suspended laptop does."""
_RANKS_AT_ONCE = 4  # the controller holds a copy of a chunk for each
_UNDO_TIMEOUT_SECONDS = 5.0


class _RankLost(Exception):
    """The transfer cannot go on, and `require_ready` has the report."""


class Transaction:
    def __init__(self, pool: Pool, job: Job, request: clients.TransferRequest) -> None:
        self._pool = pool
        self._job = job
        self._request = request
        self._what = f"{'pull' if isinstance(request, clients.Pull) else 'push'} {', '.join(request.names)}"
        self._not_undone: list[int] = []

    async def run(self) -> object:
        request = self._request
        ranks = range(len(self._pool.members)) if isinstance(request, clients.PushFrom) else request.ranks
        if isinstance(request, clients.Pull):
            await sharing.hold_cells(self._pool, self._job, ranks)
        async with self._transaction(ranks):
            match request:
                case clients.Push():
                    await self._send(request.parcels, between_ranks=False)
                    await self._commit(ranks, between_ranks=False)
                    return None
                case clients.PushFrom():
                    return await self._push_from(request, ranks)
                case clients.Pull():
                    await self._pull(request)
                    return states(self._pool)
                case clients.ListOwnVariables():
                    return await self._own_variables(ranks)
                case _:
                    raise unknown(request)

    async def _push_from(self, request: clients.PushFrom, everyone: Sequence[int]) -> tuple[str, ...]:
        """Returns the names that were copied, which include a model's optimizers."""
        source = request.source
        known = await self._own_variables(everyone)
        receivers = [rank for rank in request.ranks if rank != source]
        own = {rank: known[rank] for rank in receivers or [source]}
        pack = rq.Pack(request.names, for_rank=True, not_needed=moved_globals.not_needed(own))
        parcel: rq.Parcel = (await self._ask([source], pack))[source].value
        parts = [memoryview(bytearray(size)) for size in parcel.sizes]
        async for chunk in self._fetch(source, parcel):
            fill(parts, chunk.request, chunk.buffers)
        self._pool.tell([self._pool.members[source]], rq.ResolveTransfer(commit=False))
        await self._send([([rank], parts) for rank in receivers], between_ranks=True)
        await self._commit(everyone, between_ranks=True)
        # Ranks have run the same cells, so it is no news that a receiver has its own globals.
        for note in moved_globals.lacking_note(parcel, own):
            self._job.listener.note(note)
        return parcel.names

    async def _pull(self, request: clients.Pull) -> None:
        pool = self._pool
        job = self._job
        ranks = request.ranks
        pack = rq.Pack(request.names, not_needed=request.not_needed, checksums=len(ranks) > 1)
        if all(name.isidentifier() for name in request.names):
            parcels = {rank: call.value for rank, call in (await self._ask(ranks, pack)).items()}
        else:  # an expression may communicate
            parcels = await self._pack_in_a_cell(
                dataclasses.replace(pack, collective=len(ranks) == len(pool.members)), ranks
            )
        if any(parcel.needs_every_rank for parcel in parcels.values()):
            everyone = range(len(pool.members))
            await sharing.hold_cells(pool, job, everyone)
            try:
                parcels = await self._pack_in_a_cell(dataclasses.replace(pack, collective=True), everyone)
            finally:
                pool.tell((m for m in pool.members if m.rank not in ranks), rq.ResolveTransfer(commit=False))
        self._job.listener.publish(clients.Packed(parcels))
        for rank in ranks:
            async for chunk in self._fetch(rank, parcels[rank]):
                self._job.listener.publish(chunk)
                job.chunks_unconfirmed += 1
                await self._await_client()

    async def _await_client(self) -> None:
        """Let the client catch up. One that is slow or suspended must not keep a cell paused that it holds."""
        pool = self._pool
        job = self._job

        def held_cells() -> list[Job]:
            return [cell for cell in pool.jobs if job.id in cell.held_for and not cell.pause_requested]

        def has_room() -> bool:
            return job.chunks_unconfirmed < (_CHUNKS_AHEAD_OF_A_HELD_CELL if held_cells() else _CHUNKS_IN_FLIGHT)

        while not await pool.wait(has_room, _SECONDS_FOR_A_CHUNK, job.check):
            if held := held_cells():
                raise OptionError(
                    f"the pull was given up so that {held[0].began.title} could go on: this client received less than "
                    f"{_size(_CHUNK_BYTES)} in {_SECONDS_FOR_A_CHUNK:g} s. On a slow link, use %dist_pause first"
                )

    async def _pack_in_a_cell(self, pack: rq.Pack, ranks: Sequence[int]) -> dict[int, rq.Parcel]:
        await run_cell(self._pool, self._job, pack, ranks)
        parcels = {m.rank: m.ended.value for m in self._pool.members if m.ended and m.rank in self._request.ranks}
        self._require_success(parcels)
        return parcels

    @contextlib.asynccontextmanager
    async def _transaction(self, ranks: Sequence[int]) -> AsyncIterator[None]:
        pool = self._pool
        await require_ready(pool, self._job, ranks)
        try:
            try:
                yield
            except _RankLost:
                await require_ready(pool, self._job, ranks)
                raise self._failure(list(ranks), "the connection was lost for a while. Try again") from None
        except DistributedError as error:
            if self._not_undone:
                notes = [note for note in error.report.pool if note != UNCHANGED]
                raise error_for(
                    dataclasses.replace(error.report, pool=[*notes, self._describe_unconfirmed_undo()])
                ) from None
            raise
        except Stopped:
            if self._not_undone:
                self._job.listener.note(self._describe_unconfirmed_undo())
            raise
        finally:
            pool.tell((pool.members[rank] for rank in ranks), rq.ResolveTransfer(commit=False))

    async def _own_variables(self, ranks: Sequence[int]) -> dict[int, moved_globals.Signatures]:
        return {rank: call.value.own for rank, call in (await self._ask(ranks, rq.Pack(()))).items()}

    async def _send(self, parcels: Sequence[tuple[Sequence[int], Sequence[Any]]], between_ranks: bool) -> None:
        batches = [
            (ranks[i : i + _RANKS_AT_ONCE], parts)
            for ranks, parts in parcels
            for i in range(0, len(ranks), _RANKS_AT_ONCE)
        ]
        for done, (ranks, parts) in enumerate(batches):
            sizes = tuple(map(len, parts))
            self._job.listener.progress(f"Sending {_size(sum(sizes))}: {done} of {len(batches)} done…")
            if is_large := sum(sizes) > _CHUNK_BYTES:
                await self._ask(ranks, rq.Expect(sizes))
                for chunk in _chunks(sizes):
                    pieces = [parts[part][offset : offset + length] for part, offset, length in chunk.pieces]
                    await self._ask(ranks, rq.Deliver(chunk), pieces)
            await self._ask(ranks, rq.Unpack(in_place=between_ranks), () if is_large else parts)

    async def _commit(self, ranks: Sequence[int], between_ranks: bool) -> None:
        self._check(ranks)
        try:
            # A DDP model that is new to one rank must lay out its buckets as the others do.
            await self._ask(ranks, rq.ResolveTransfer(commit=True, reset_ddp=between_ranks))
        except Exception:
            # A rank takes requests in order, so one that is slow or stopped still undoes its commit in the end.
            members = [self._pool.members[rank] for rank in ranks]
            request = rq.ResolveTransfer(commit=False, reset_ddp=between_ranks, undo=True)
            calls = await self._pool.ask(members, request, _UNDO_TIMEOUT_SECONDS)
            undone = {rank for rank, call in calls.items() if not isinstance(call.value, rq.Refusal)}
            self._not_undone = [member.rank for member in members if member.rank not in undone and not member.death]
            raise

    def _describe_unconfirmed_undo(self) -> str:
        ranks = sentence(name_ranks(self._not_undone, "has", "have"))
        return f"{ranks} not confirmed that the old values are back. Push again before you use them."

    async def _fetch(self, rank: int, parcel: rq.Parcel) -> AsyncIterator[clients.Chunk]:
        pool = self._pool
        member = self._pool.members[rank]
        arrived = 0
        chunks = collections.deque(_chunks(parcel.sizes))
        flying: collections.deque[tuple[rq.Fetch, PendingReply]] = collections.deque()
        try:
            while chunks or flying:
                while chunks and len(flying) < _CHUNKS_IN_FLIGHT:
                    flying.append((chunks[0], pool.call(member, chunks.popleft())))
                self._job.check()
                await pool.wait(lambda: flying[0][1].done, None, lambda: self._check([rank]))
                request, call = flying.popleft()
                arrived += sum(map(len, call.buffers))
                self._job.listener.progress(
                    f"Receiving from rank {rank}: {_size(arrived)} of {_size(sum(parcel.sizes))}…"
                )
                yield clients.Chunk(rank, request, call.buffers)
        finally:
            for _, call in flying:
                pool.forget(call)

    async def _ask(
        self, ranks: Sequence[int], request: rq.Request, parts: Sequence[Any] = ()
    ) -> dict[int, PendingReply]:
        members = [self._pool.members[rank] for rank in ranks]
        calls = await self._pool.ask(members, request, None, lambda: self._check(ranks), parts)
        if len(calls) < len(members):
            raise _RankLost
        self._require_success({rank: call.value for rank, call in calls.items()})
        return calls

    def _require_success(self, replies: Mapping[int, object]) -> None:
        problems = {rank: reply.message for rank, reply in replies.items() if isinstance(reply, rq.Refusal)}
        problems |= {rank: r.problem for rank, r in replies.items() if isinstance(r, rq.Parcel) and r.problem}
        if first := next(iter(problems.values()), None):
            raise self._failure([rank for rank, message in problems.items() if message == first], first)

    def _check(self, ranks: Sequence[int]) -> None:
        pool = self._pool
        self._job.check()
        if pool.hosts[0].lost or any(pool.members[rank].death or pool.members[rank].host.lost for rank in ranks):
            raise _RankLost
        if stopped := [rank for rank in ranks if pool.members[rank].stopped_since]:
            raise self._failure(stopped, "the process is stopped. Continue it, or use %dist_restart")
        if pool.restarts and not pool.needs_healing:
            raise self._failure(list(ranks), f"the pool's {pool.restarts[0].name} was restarted. Try again")

    def _failure(self, ranks: list[int], reason: str) -> Exception:
        return error_for(failure_report(self._what, ranks, reason, states(self._pool)))


def _chunks(sizes: Sequence[int]) -> Iterator[rq.Fetch]:
    pieces = list[tuple[int, int, int]]()
    room = _CHUNK_BYTES
    for part, size in enumerate(sizes):
        offset = 0
        while offset < size:
            length = min(room, size - offset)
            pieces.append((part, offset, length))
            offset = offset + length
            room = room - length
            if not room:
                yield rq.Fetch(tuple(pieces))
                pieces = []
                room = _CHUNK_BYTES
    if pieces:
        yield rq.Fetch(tuple(pieces))


def _size(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"
