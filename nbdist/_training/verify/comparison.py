"""The leader's part: sets the reference up, runs it, and measures the ranks' gradients and activations against it."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from nbdist._errors import OptionError
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Activation, Gradient, Noise
from nbdist._training.values.tensors import is_finite
from nbdist._training.verify import activation_matching, memory
from nbdist._training.verify.activation_matching import Offered, RankRecords
from nbdist._training.verify.exchange import LEADER, Exchange
from nbdist._training.verify.layouts import Part
from nbdist._training.verify.matching import Match, Matcher, Target, module_names
from nbdist._training.verify.measuring import Piece, measure, with_noise_of
from nbdist._training.verify.randomness import DROPOUT
from nbdist._training.verify.reference import Reference
from nbdist._training.verify.rounding import Perturbation
from nbdist._training.verify.running import Run
from nbdist._training.verify.weights import Held, Weight, weights_of

_COPIES_OF_THE_WEIGHTS = 4  # the weights, two runs' gradients, and the casts and sums in between
_NEEDS_A_REFERENCE = "Give one with --against, as in %dist_verify step(model, batch) --against step(plain_model, whole)"


class Side(NamedTuple):
    """What one rank tells the leader of its parallel step."""

    held: list[Held]
    modules: list[str]
    epsilon: float


class Comparison:
    def __init__(self, reference: Reference, sides: Sequence[Side], exchange: Exchange) -> None:
        self.gradients: list[Gradient] = []
        self.unmatched = ""
        self.only_on_some_ranks: dict[str, None] = {}
        """The parameters of which a rank has a copy that it does not train."""
        self.unused: list[str] = []
        """The parameters that require a gradient, and get none on either side."""
        self.has_strangers = False
        """The ranks have weights that the reference lacks."""
        self._reference = reference
        self._sides = sides
        self._exchange = exchange
        self._weights = weights_of([side.held for side in sides])
        self._matches: list[tuple[Weight, Match]] = []
        self._targets: dict[str, Target] = {}
        self._least_epsilon = 0.0

    def require_one_model(self) -> None:
        """Refuse unless all ranks have the same model, apart from the shardings that torch declares."""
        by_name = collections.defaultdict(list)
        for weight in self._weights:
            by_name[weight.name].append(weight)
        for name, weights in by_name.items():
            lacking = set(range(len(self._sides))).difference(*(weight.ranks for weight in weights))
            if lacking:
                raise OptionError(
                    f"{name_ranks(lacking, 'does', 'do')} not use `{name}`, as in a pipeline, so nbdist cannot derive "
                    f"a reference. {_NEEDS_A_REFERENCE}"
                )
            other = next((weight for weight in weights if weight.identity != weights[0].identity), None)
            if other:
                raise OptionError(
                    f"`{name}` differs between {name_ranks([weights[0].ranks[0], other.ranks[0]])}. If it should be "
                    "equal, give every rank the same seed before it builds the model. If you have split it by hand, "
                    f"nbdist cannot derive a reference. {_NEEDS_A_REFERENCE}"
                )

    def gather_weights(self, keys: Mapping[str, object], device: torch.device) -> None:
        """Give the reference the whole of each sharded weight that it can reach. `keys` has the leader's, by name."""
        reachable = {parameter.key for parameter in self._reference.runner.parameters}
        own = [weight for weight in self._weights if LEADER in weight.ranks and keys[weight.name] in reachable]
        sharded = [weight for weight in own if weight.held[0].shard.mesh]
        size = sum(torch.Size(weight.shape).numel() * weight.held[0].weight.dtype.itemsize for weight in sharded)
        memory.require(size * _COPIES_OF_THE_WEIGHTS, device, "the whole model and its gradients")
        for weight in sharded:
            self._reference.whole_weights[keys[weight.name]] = weight.values(self._exchange).reshape(weight.shape)

    def compare_gradients(self, run: Run, is_derived: bool) -> None:
        """Measure the gradients against those of this run of the reference, and measure the noise of rounding."""
        self._take_targets(run)
        coarsest = max(side.epsilon for side in self._sides)
        if coarsest > run.operators.epsilon:
            self._least_epsilon = coarsest
        if is_derived:
            self._matches = [(weight, Match(weight.name, Part.whole(weight.shape))) for weight in self._weights]
        else:
            self._match_by_values()

        pieces: dict[str, list[tuple[Held, tuple[Part, Part]]]] = collections.defaultdict(list)
        for weight, match in self._matches:
            pieces[match.name] += [(held, (match.part, held.part)) for held in weight.held if held.part.elements]
        trained = {each.name for each in self._reference.runner.parameters if each.stored.requires_grad}
        epsilon = max(coarsest, run.operators.epsilon)
        for name, target in self._targets.items():
            found = self._gradient_pieces(name, pieces[name])
            if found and (target.gradient is not None or any(held.gradient for held, _ in pieces[name])):
                expected = torch.zeros_like(target.weight) if target.gradient is None else target.gradient
                self.gradients.append(Gradient(name, measure(expected, found, Noise(), epsilon)))
            elif name in trained:
                self.unused.append(name)
        self._add_noise(self._reference.run(Perturbation(self._least_epsilon)))

    def compare_activations(
        self, offered: Sequence[Sequence[Offered]], depth: int, is_thorough: bool
    ) -> list[Activation]:
        """Run the reference again to record it. `is_thorough` also looks for what a rounding could tip over."""
        records = self._reference.run(depth=depth).recorder.records
        noises = activation_matching.Noises(records)
        for sign in (1.0, -1.0) if is_thorough else (1.0,):
            perturbed = self._reference.run(Perturbation(self._least_epsilon, sign, is_thorough), depth)
            noises.add(perturbed.recorder.records)
            self._add_noise(perturbed)
            del perturbed

        names = {parameter.name: parameter.names for parameter in self._reference.runner.parameters}
        everything = {name for each in names.values() for name in each}
        ranks = []
        for own, renamed, side in zip(offered, self._renames(names), self._sides, strict=True):
            held = set(renamed.values())
            ranks.append(RankRecords(own, module_names(renamed, side.modules), held, everything - held))
        epsilon = max(each.measurement.epsilon for each in self.gradients)
        return activation_matching.compare(records, noises, ranks, self._exchange, epsilon)

    def _renames(self, names: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
        """Map each rank's names of parameters to the reference's. Of a tied one's, only an equal name is sure."""
        renames: list[dict[str, str]] = [{} for _ in self._sides]
        for weight, match in self._matches:
            theirs = names[match.name]
            for held in weight.held:
                for ours in held.names:
                    if ours in theirs or len(theirs) == 1:
                        renames[held.weight.rank][ours] = ours if ours in theirs else theirs[0]
        return renames

    def _take_targets(self, run: Run) -> None:
        runner = self._reference.runner
        for parameter in runner.parameters:
            weight = self._reference.whole_weights.get(parameter.key)
            gradient = run.gradients.get(parameter.key)
            self._targets[parameter.name] = Target(parameter.weight() if weight is None else weight, gradient)
            if gradient is not None and not is_finite(gradient):
                raise OptionError(
                    f"one process gets NaN or inf in the gradient of `{parameter.name}` too, so there is nothing to "
                    f"compare with{_after_fixing(run)}. %%distributed --check finds where they arise"
                )
        if not any(gradient.any() for gradient in run.gradients.values()):
            raise OptionError(f"as one process the step gives no gradient but zeros{_after_fixing(run)}")

    def _match_by_values(self) -> None:
        matcher = Matcher(self._targets, self._exchange)
        strangers = []
        for weight in self._weights:
            match = matcher.match(weight)
            if match:
                self._matches.append((weight, match))
            elif any(held.gradient for held in weight.held):
                strangers.append(weight.name)
        if strangers and not any(self._is_distinctive(match) for _, match in self._matches):
            raise OptionError(
                f"the reference has other weights than the ranks: no part of it has the values of {listed(strangers)}. "
                "Build both from the same weights, as with one seed or one state_dict"
            )

        parts = collections.defaultdict(set)
        for _, match in self._matches:
            parts[match.name].add(match.part)
        trained = {name: target for name, target in self._targets.items() if target.gradient is not None}
        lacking = [name for name, each in trained.items() if sum(p.elements for p in parts[name]) < each.weight.numel()]
        self.has_strangers = bool(strangers)
        sentences = []
        if strangers:
            sentences.append(f"No part of the reference has the values of the ranks' {listed(strangers)}.")
        if lacking:
            sentences.append(f"The ranks do not hold all of the reference's {listed(lacking)}.")
        self.unmatched = " ".join(sentences)

    def _is_distinctive(self, match: Match) -> bool:
        """Whether the weight is more than a constant, such as the zeros of a bias, which any model would match."""
        weight = self._targets[match.name].weight
        return bool(weight.numel() and (weight != weight.reshape(-1)[0]).any())

    def _gradient_pieces(self, name: str, places: Sequence[tuple[Held, tuple[Part, Part]]]) -> list[Piece]:
        """A missing gradient counts as zeros. A copy is left out if another rank evidently owns that part."""
        updated = {parts for held, parts in places if held.has_an_optimizer}
        covered = {parts for held, parts in places if held.gradient}
        pieces = []
        for held, parts in places:
            rank = held.weight.rank
            updates_others = parts in updated and not held.has_an_optimizer and rank in self._ranks_with_optimizers
            trains_others = parts in covered and not held.gradient and rank not in self._replicating_ranks
            if updates_others or trains_others:
                self.only_on_some_ranks[name] = None
            elif held.gradient:
                load = functools.partial(self._exchange.fetch, held.gradient)
                pieces.append(Piece(rank, parts, held.gradient.checksum, load))
            else:
                pieces.append(Piece(rank, parts, "", functools.partial(torch.zeros, held.weight.shape)))
        return pieces

    @functools.cached_property
    def _ranks_with_optimizers(self) -> set[int]:
        return {rank for rank, side in enumerate(self._sides) if any(held.has_an_optimizer for held in side.held)}

    @functools.cached_property
    def _replicating_ranks(self) -> set[int]:
        """The ranks that have most of their gradients in common with others, unlike a pipeline's stages or ZeRO's."""
        holders = collections.defaultdict(list)
        for weight, match in self._matches:
            for held in weight.held:
                if held.gradient:
                    holders[match, held.part].append(held.weight.rank)
        balance: collections.Counter[int] = collections.Counter()
        for ranks in holders.values():
            for rank in ranks:
                balance[rank] += 1 if len(ranks) > 1 else -1
        return {rank for rank in range(len(self._sides)) if balance[rank] >= 0}

    def _add_noise(self, perturbed: Run) -> None:
        keys = {parameter.name: parameter.key for parameter in self._reference.runner.parameters}
        for index, gradient in enumerate(self.gradients):
            expected = self._targets[gradient.name].gradient
            moved = perturbed.gradients.get(keys[gradient.name])
            noise = with_noise_of(gradient.measurement.noise, moved, expected)
            self.gradients[index] = Gradient(gradient.name, dataclasses.replace(gradient.measurement, noise=noise))


def _after_fixing(run: Run) -> str:
    drawn = sorted(run.operators.randomness.fixed - {DROPOUT})
    if not drawn:
        return ""
    return f". nbdist has {listed(drawn)} give a fixed value, so draw those numbers first, as a part of the batch"
