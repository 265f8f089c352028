"""Compares the ranks' training state, and decides what may be copied where. Nothing that is right is overwritten."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nbdist._protocol import training as kinds
from nbdist._protocol.training import Copy, Part, PartKey, Position, Standing, Survey, Training

_SAMPLES_COMPARED = 3  # local SGD agrees after every few steps
_NEVER_COPIED = (kinds.BUFFERS, kinds.EXTRAS)
_OF_OPTIMIZERS = (kinds.WEIGHTS, kinds.OPTIMIZER)
_OF_SCHEDULERS = (kinds.RATES, kinds.SCHEDULE)
"""The kinds of part that their steps write."""

Copies = Mapping[int, Training]
"""Each rank's copy of one training."""


@dataclass
class FaultHistory:
    """What earlier faults have shown, which the ranks' present state no longer does.

    It is kept by rank and serial. A checksum alone identifies nothing, since seeded training repeats its weights.
    """

    spoiled: dict[tuple[int, int], tuple[str, Position]] = field(default_factory=dict)
    """The checksum of weights that an abort has made suspect, and the last optimizer step that they had taken."""
    chosen: dict[tuple[int, int], str] = field(default_factory=dict)
    """The checksum of weights that a report has named as the source. Later cells erase some of the reasons."""
    differed: set[tuple[int, int, PartKey]] = field(default_factory=set)
    """The parts that differed for no fault's sake, until all their ranks are found equal."""
    differed_in_full: dict[str, set[str]] = field(default_factory=dict)
    """The paths of each variable at which survivors differed when they were compared in full."""
    refilled: set[tuple[int, int, PartKey]] = field(default_factory=set)
    """The trained parts, by rank and serial, that were found equal on a rank that had taken no step with them."""
    replicas: set[tuple[int, int, PartKey]] = field(default_factory=set)
    """The parts, by rank and serial, that a fault has driven apart. They stay replicas even if training goes on."""
    unmended: set[tuple[int, int, PartKey]] = field(default_factory=set)
    """Those of `replicas` that have not been found equal since."""


@dataclass
class ReplicaFinding:
    """What the comparison of the ranks found about one training."""

    name: str
    copies: list[Copy] = field(default_factory=list)
    apart: bool = False
    """The training's ranks have taken different numbers of steps."""
    equal: list[str] = field(default_factory=list)
    """The holders that were found equal."""
    in_step: list[str] = field(default_factory=list)
    """The sharded optimizers that have taken the same steps on every rank."""
    behind: dict[str, list[int]] = field(default_factory=dict)
    """For each other sharded optimizer, the ranks on which it has taken fewer steps."""
    not_replicas: list[str] = field(default_factory=list)
    """Holders that are not equal, and may not be meant to be."""
    drifted: bool = False
    """The replicas were not equal before the fault either."""
    suspects: dict[int, str] = field(default_factory=dict)
    cut_short: list[int] = field(default_factory=list)
    """The ranks on which an optimizer's step may be half done."""
    half_scheduled: list[int] = field(default_factory=list)
    """Those on which a scheduler's step may be, and no copy mends that."""
    has_half_done_parts: bool = False
    """No copy mends some part that a step has left half done, as none can if it is a shard."""
    has_no_sound_copy: bool = False
    own_buffers: list[str] = field(default_factory=list)
    """The models whose buffers differ."""
    left_alone: dict[str, bool] = field(default_factory=dict)
    """The optimizers that are out of step but may be sharded, each with whether its state differed before the fault."""
    last_updates: dict[int, Position] = field(default_factory=dict)
    """Where each rank's optimizers have got to."""
    standings: dict[int, dict[tuple[str, PartKey], Standing]] = field(default_factory=dict)
    """By rank, and then by the training's name there and the part's key."""


def assess(
    surveys: Mapping[int, Survey], memory: FaultHistory, failed: Collection[int] = (), named: Collection[str] = ()
) -> list[ReplicaFinding]:
    """Compare each training across the ranks, and add what was learnt to `memory`.

    `failed` are the ranks that raised an exception of their own. The user has declared the variables in `named` to be
    replicas.
    """
    doubted = {rank: (survey.ran_on, rank in failed) for rank, survey in surveys.items()}
    return [_Comparison(copies, memory, doubted, named).run() for copies in match(surveys)]


def match(surveys: Mapping[int, Survey]) -> list[Copies]:
    """Pair the ranks' trainings by any name that they share, since one rank may have more names for an object."""
    matched: list[dict[int, Training]] = []
    by_alias: dict[str, dict[int, Training]] = {}
    for rank, survey in sorted(surveys.items()):
        for each in survey.trainings:
            known = (by_alias.get(alias) for alias in (each.name, *sorted(each.aliases)))
            copies = next((found for found in known if found and rank not in found), None)
            if copies is None:
                copies = {}
                matched.append(copies)
            copies[rank] = each
            for alias in each.aliases:
                by_alias.setdefault(alias, copies)
    return list(matched)


def is_named(aliases: Collection[str], named: Collection[str]) -> bool:
    """Return whether the user named any of the aliases. `trainer` also names `trainer.model`."""
    return any(alias == name or alias.startswith((f"{name}.", f"{name}[")) for alias in aliases for name in named)


class _Comparison:
    def __init__(
        self, copies: Copies, memory: FaultHistory, doubted: Mapping[int, tuple[bool, bool]], named: Collection[str]
    ) -> None:
        self._copies = copies
        self._memory = memory
        self._doubted = doubted
        self._named = named
        self._is_named = any(is_named(each.aliases, named) for each in copies.values())
        self._finding = ReplicaFinding(_most_common([each.name for each in copies.values()]))
        self._parts: dict[PartKey, dict[int, Part]] = collections.defaultdict(dict)
        for rank, each in copies.items():
            for part in each.parts:
                self._parts[part.key][rank] = part
        weights = {key: parts for key, parts in self._parts.items() if key.kind == kinds.WEIGHTS}
        self._weights = {
            rank: "".join(parts[rank].checksum for _, parts in sorted(weights.items()) if rank in parts)
            for rank in copies
        }
        self._spoiled: set[str] = set()
        self._half_done = {(rank, key) for key, parts in self._parts.items() for rank in _half_done(parts)}
        self._kept_equal_by_hand = any(not key.peers and self._agreed(key, parts) for key, parts in weights.items())

    def run(self) -> ReplicaFinding:
        finding = self._finding
        finding.last_updates = {rank: _last_update(each) for rank, each in self._copies.items()}
        self._find_unsound_replicas()
        for key, parts in sorted(self._parts.items(), key=lambda item: item[0].kind != kinds.WEIGHTS):
            if key.kind in _NEVER_COPIED:
                self._compare_extras(key, parts)
            elif len(parts) > 1 or len(key.peers) > 1:
                self._compare(key, parts)
            for rank in parts:
                if standing := self._standing(rank, key, parts):
                    finding.standings.setdefault(rank, {})[self._copies[rank].name, key] = standing
        self._compare_steps()
        self._find_what_stays_half_done()
        wrong = {*(copy.holder for copy in finding.copies), *finding.not_replicas, *finding.behind}
        shards = {part.holder for key, parts in self._parts.items() if len(key.peers) == 1 for part in parts.values()}
        wrong |= shards
        finding.equal = [holder for holder in dict.fromkeys(finding.equal) if holder not in wrong]
        return finding

    def _find_unsound_replicas(self) -> None:
        """Record the replicas that were cut short, and those that are suspect and equal to no sound one."""
        copies = self._copies
        weights = self._weights
        versions = {rank: (weights[rank], self._finding.last_updates[rank]) for rank in copies}
        remembered = {rank: self._memory.spoiled.pop((rank, each.serial), None) for rank, each in copies.items()}
        suspect = {rank for rank, each in copies.items() if each.suspect or remembered[rank] == versions[rank]}
        sound = {weights[rank] for rank, each in copies.items() if not (rank in suspect or _is_cut_short(each))} - {""}
        doubtful = {rank: each for rank, each in copies.items() if weights[rank] not in sound}
        self._spoiled = {weights[rank] for rank in suspect} - sound - {""}
        for rank, each in copies.items():
            if weights[rank] in self._spoiled:
                self._memory.spoiled[rank, each.serial] = versions[rank]
        self._finding.suspects = {rank: each.suspect for rank, each in doubtful.items() if each.suspect}
        self._finding.cut_short = sorted({rank for rank, key in self._half_done if key.kind in _OF_OPTIMIZERS})

    def _find_what_stays_half_done(self) -> None:
        left = set(self._half_done)
        for copy in self._finding.copies:
            if copy.from_owners or (copy.source, copy.key) not in self._half_done:
                left -= {(rank, copy.key) for rank in copy.names}
        self._finding.half_scheduled = sorted({rank for rank, key in left if key.kind in _OF_SCHEDULERS})
        self._finding.has_half_done_parts = any(key.kind != kinds.SCALE for _, key in left)

    def _compare(self, key: PartKey, parts: Mapping[int, Part]) -> None:
        finding = self._finding
        holder = _most_common([part.holder for part in parts.values()])
        usable = [rank for rank in parts if self._weights[rank] not in self._spoiled]
        if not usable and (key.peers or self._kept_equal_by_hand):
            finding.has_no_sound_copy = True
        elif _are_equal(parts):
            if any(part.samples for part in parts.values()):
                self._memory.refilled |= self._ids(key, [rank for rank in parts if not parts[rank].samples])
            if self._is_equal_everywhere(key, parts) and len(parts) > 1:
                finding.equal.append(holder)
        elif usable and self._are_replicas(key, parts):
            self._plan_copy(key, parts, holder, self._soundest(usable))
        else:
            self._leave_alone(key, parts, holder)

    def _compare_extras(self, key: PartKey, parts: Mapping[int, Part]) -> None:
        if not _are_equal(parts):
            self._memory.differed |= self._ids(key, parts)
        elif self._is_equal_everywhere(key, parts):
            return
        holder = _most_common([part.holder for part in parts.values()])
        if key.kind == kinds.EXTRAS:
            self._finding.not_replicas.append(holder)
        else:
            self._finding.own_buffers.append(holder)

    def _is_equal_everywhere(self, key: PartKey, parts: Mapping[int, Part]) -> bool:
        """Call this for parts that are equal. Survivors cannot disprove a difference that a dead rank had."""
        ids = self._ids(key, parts)
        if len(parts) == len(key.peers or self._doubted):
            self._memory.differed -= ids
            self._memory.unmended -= ids
        return self._memory.differed.isdisjoint(ids)

    def _plan_copy(self, key: PartKey, parts: Mapping[int, Part], holder: str, source: int) -> None:
        finding = self._finding
        self._memory.replicas |= self._ids(key, parts)
        self._memory.unmended |= self._ids(key, parts)
        self._memory.differed -= self._ids(key, parts)
        for rank in parts:
            self._memory.chosen[rank, self._copies[rank].serial] = self._weights[source]
        targets = tuple(rank for rank, part in parts.items() if part.checksum != parts[source].checksum)
        from_owners = key.kind == kinds.WEIGHTS and source in finding.cut_short and self._has_all_owners(key)
        names = {rank: self._copies[rank].name for rank in (parts if from_owners else (source, *targets))}
        finding.copies.append(Copy(names, key, holder, source, targets, from_owners))
        finding.apart |= len({self._copies[rank].position for rank in parts}) > 1

    def _leave_alone(self, key: PartKey, parts: Mapping[int, Part], holder: str) -> None:
        finding = self._finding
        finding.not_replicas.append(holder)
        finding.drifted |= key.kind == kinds.WEIGHTS and bool(key.peers)
        is_shared = bool(key.peers or self._kept_equal_by_hand) and not finding.drifted
        if is_shared and any(part.may_be_sharded for part in parts.values()):
            is_cut_short = any(_is_cut_short(self._copies[rank]) for rank in parts)
            if is_cut_short or len({part.position for part in parts.values()}) > 1:
                finding.left_alone[holder] = self._agreed(key, parts) is False
        self._memory.differed |= self._ids(key, parts)

    def _standing(self, rank: int, key: PartKey, parts: Mapping[int, Part]) -> Standing | None:
        ids = self._ids(key, [rank])
        if self._weights[rank] in self._spoiled:
            return Standing.UNSOUND
        if key.kind not in _NEVER_COPIED and self._is_declared_by_name([parts[rank]]):
            return Standing.MENDED
        if ids <= self._memory.differed:
            return Standing.DIFFERED
        if ids <= self._memory.unmended:
            return Standing.MENDED
        return Standing.AGREED if len(parts) > 1 else None

    def _ids(self, key: PartKey, ranks: Iterable[int]) -> set[tuple[int, int, PartKey]]:
        return {(rank, self._copies[rank].serial, key) for rank in ranks}

    def _is_declared_by_name(self, parts: Collection[Part]) -> bool:
        """Naming a model or its trainer is no consent to overwrite what may be an optimizer's shards."""
        if any(part.may_be_sharded for part in parts):
            return any(part.holder in self._named for part in parts)
        return self._is_named

    def _has_all_owners(self, key: PartKey) -> bool:
        is_whole = set(key.peers) == set(self._parts[key]) and not self._finding.suspects
        return is_whole and all(each.uses_zero for each in self._copies.values())

    def _are_replicas(self, key: PartKey, parts: Mapping[int, Part]) -> bool:
        if self._is_declared_by_name(parts.values()):
            return True
        if key.kind == kinds.SCALE:
            return len({(part.position, part.cut_short) for part in parts.values()}) > 1
        if key.kind == kinds.FROZEN or (key.kind == kinds.OPTIMIZER and self._finding.drifted):
            return False
        agreed = self._agreed(key, parts)
        if agreed is None:
            has_differed = not self._memory.differed.isdisjoint(self._ids(key, parts))
            agreed = not (has_differed or any(part.may_be_sharded for part in parts.values()))
        return agreed and bool(key.peers or self._kept_equal_by_hand)

    def _agreed(self, key: PartKey, parts: Mapping[int, Part]) -> bool | None:
        """Return whether the ranks were equal after the last steps that all of them took, or None if there are none."""
        if not self._memory.replicas.isdisjoint(self._ids(key, parts)):
            return True
        common = sorted(set.intersection(*(set(part.samples) for part in parts.values())))[-_SAMPLES_COMPARED:]
        if not common or len(parts) < 2:
            return None if self._memory.refilled.isdisjoint(self._ids(key, parts)) else True
        return all(len({part.samples[position] for part in parts.values()}) == 1 for position in common)

    def _soundest(self, ranks: list[int]) -> int:
        """Pick the rank to copy from.

        Finite weights count most, since a rank that skipped a NaN is behind but right.
        """
        votes = collections.Counter(self._weights[rank] for rank in ranks)
        half_done = {rank for rank, _ in self._half_done}

        def merit(rank: int) -> tuple[object, ...]:
            each = self._copies[rank]
            (ran_on, failed) = self._doubted[rank]
            # One that was cut in its scheduler's step still has whole weights.
            whole = (rank not in self._finding.cut_short, rank not in half_done)
            was_chosen = self._weights[rank] == self._memory.chosen.get((rank, each.serial))
            return each.is_finite, whole, each.position, was_chosen, not ran_on, votes[self._weights[rank]], not failed

        return max(ranks, key=merit)

    def _compare_steps(self) -> None:
        """Shards and stages have nothing to be compared with, but their optimizers must have stepped alike."""
        # A copy mends only its own part: that of a replicated bias leaves the shards beside it behind.
        copies = [copy for copy in self._finding.copies if copy.key.kind == kinds.OPTIMIZER]
        mended = {(copy.key, rank) for copy in copies for rank in copy.targets}
        unmended = set()
        positions: dict[tuple[int, tuple[int, ...]], dict[int, Part]] = collections.defaultdict(dict)
        for key, parts in self._parts.items():
            for rank, part in parts.items():
                team = self._copies[rank].team
                if key.kind == kinds.OPTIMIZER and key.peers and key.peers != team:
                    positions[key.index, team][rank] = part
                    if (key, rank) not in mended:
                        unmended.add((key.index, rank))
        for (index, _), parts in positions.items():
            holder = _most_common([p.holder for p in parts.values()])
            furthest = max(p.position for p in parts.values())
            behind = [rank for rank, part in parts.items() if part.position < furthest and (index, rank) in unmended]
            if behind:
                self._finding.behind.setdefault(holder, []).extend(behind)
            elif len(parts) > 1 and not mended:
                self._finding.in_step.append(holder)


def _are_equal(parts: Mapping[int, Part]) -> bool:
    return len({part.checksum for part in parts.values()}) == 1


def _half_done(parts: Mapping[int, Part]) -> list[int]:
    """List the ranks whose part was cut short, unless it equals one that was not.

    Each part is judged by itself: Adam counts the step and moves its averages before it changes any weight.
    """
    whole = {part.checksum for part in parts.values() if not part.cut_short} - {""}
    return [rank for rank, part in parts.items() if part.cut_short and part.checksum not in whole]


def _is_cut_short(training: Training) -> bool:
    return any(part.cut_short for part in training.parts if part.key.kind in _OF_OPTIMIZERS)


def _last_update(training: Training) -> Position:
    return max((part.position for part in training.parts if part.key.kind == kinds.OPTIMIZER), default=(0, 0))


def _most_common(names: list[str]) -> str:
    return collections.Counter(names).most_common(1)[0][0]
