"""The first rank's decisions in a verification: what the reference is, how much to record, and what to report."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from nbdist._diagnosis.verification.fits import Tolerance, fit_of, gradient_fits, wrong_among
from nbdist._errors import OptionError
from nbdist._guard.guard import Guard
from nbdist._machine.limits import usable_cpus
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Activation, Doubts, Verification
from nbdist._training.verify import memory, remarks, sizes
from nbdist._training.verify.activation_matching import Offered
from nbdist._training.verify.activations import EVERYTHING, NOTHING
from nbdist._training.verify.batch import Batch, Item, Joined
from nbdist._training.verify.comparison import Comparison, Side
from nbdist._training.verify.exchange import Exchange
from nbdist._training.verify.randomness import DROPOUT
from nbdist._training.verify.reference import Reference
from nbdist._training.verify.remarks import Story
from nbdist._training.verify.running import Run, Runner

_BYTES_OF_A_SMALL_MODEL = 16 << 20  # of activations
_CLEAR_FACTOR = 0.25
_RECORDINGS_AT_ONCE = 4  # the ranks' own, the reference's, a perturbed one, and room for the runs themselves


class Told(NamedTuple):
    """All that a rank tells the leader after its first run."""

    side: Side
    story: Story
    items: Mapping[str, Item]
    has_backward: bool
    bytes_by_depth: Mapping[int, int]
    bytes_of_a_call: float
    room: int


class _Attempt(NamedTuple):
    comparison: Comparison
    reference: Reference
    run: Run
    joined: Joined | None

    def agrees(self) -> bool:
        return not wrong_among(gradient_fits(self.comparison.gradients))

    def misfit(self) -> float:
        """How far a typical gradient is from being the reference's, apart from a factor or a missing sum."""
        measurements = [each.measurement for each in self.comparison.gradients]
        return statistics.median(fit_of(each.sums or each.pieces, Tolerance(0.0)).residual for each in measurements)


class Leader:
    def __init__(
        self, runner: Runner, batch: Batch | None, everyone: Sequence[Told], exchange: Exchange, guard: Guard
    ) -> None:
        """There is a `batch` unless the user has given a reference."""
        self._runner = runner
        self._batch = batch
        self._everyone = everyone
        self._exchange = exchange
        self._guard = guard
        self._stories = [told.story for told in everyone]
        self._remarks: list[str] = []
        self._doubts = Doubts()
        self._gathers = False
        self._activations: list[Activation] = []

    def compare_gradients(self, against: Callable[[], Runner]) -> int:
        """Return the depth of modules down to which the activations are to be recorded."""
        self._require_gradients()
        with self._working_alone():
            attempt = self._best_derived_attempt(self._batch) if self._batch else self._attempt(against(), None)
        self._comparison, reference, run, joined = attempt

        unknown = run.operators.randomness.unknown.union(*(story.unknown for story in self._stories))
        if unknown and self._differs():
            raise OptionError(
                f"the step draws random numbers with {listed(sorted(unknown))}, which nbdist cannot make the same on "
                "both sides. Draw them before the step, as a part of the batch"
            )
        self._remarks = remarks.on_the_setup(self._stories, reference, joined)
        self._remarks += remarks.on_the_runs(self._stories, run, self._comparison)
        self._gathers = run.operators.gathers
        self._doubts = remarks.doubts_about(self._stories, reference, run, joined)
        return self._depth_to_record()

    def compare_activations(self, offered: Sequence[Sequence[Offered]], depth: int) -> None:
        fits = gradient_fits(self._comparison.gradients)
        # No rounding gives a constant factor that is far from 1, so that needs no second opinion.
        is_thorough = any(abs((fits[name].factor or 1) - 1) < _CLEAR_FACTOR for name in wrong_among(fits))
        try:
            with self._working_alone():
                self._activations = self._comparison.compare_activations(offered, depth, is_thorough)
        except OptionError as error:  # the verdict stands without them
            self._remarks.append(f"The activations were not compared, since {error}.")

    def result(self) -> Verification:
        unmatched = self._comparison.unmatched
        if any(story.has_strays for story in self._stories):
            unmatched += " Some parameters get gradients, and no variable of the step leads to them: pass their model."
        return Verification(
            world_size=len(self._everyone),
            gradients=tuple(self._comparison.gradients),
            activations=tuple(self._activations),
            remarks=tuple(self._remarks),
            unmatched=unmatched.strip(),
            has_strangers=self._comparison.has_strangers,
            doubts=self._doubts,
            is_derived=self._batch is not None,
            gathers=self._gathers,
        )

    @contextlib.contextmanager
    def _working_alone(self) -> Iterator[None]:
        """Take the cores of the host's other ranks, which only wait meanwhile, and no more memory than is free."""
        threads = torch.get_num_threads()
        try:
            if not self._is_small():  # on a small model, threads would only wait for each other
                torch.set_num_threads(max(threads, min(threads * len(self._guard.plan.neighbours), usable_cpus())))
            with memory.bounded():
                yield
        finally:
            torch.set_num_threads(threads)

    def _require_gradients(self) -> None:
        if any(held.gradient for told in self._everyone for held in told.side.held):
            return
        if not any(told.has_backward for told in self._everyone):
            raise OptionError("the step runs no backward pass, and it is gradients that are compared. End it with one")
        if not any(told.side.held for told in self._everyone):
            raise OptionError("no variable of the step leads to a model. Pass the model, as in step(model, batch)")
        raise OptionError(
            "the step leaves no gradient in any parameter's `.grad`. End it before it clears them, and outside no_sync"
        )

    def _best_derived_attempt(self, batch: Batch) -> _Attempt:
        """Join the batches along dimension 0, unless there is evidence for another. Then the values decide."""
        cut = batch.dimension_of_cuts([told.items for told in self._everyone])
        if cut is not None:
            return self._attempt(self._runner, cut)
        modules = (module for model in self._runner.models for module in model.modules)
        has_sequence_first = not all(vars(module).get("batch_first", True) for module in modules)
        first: _Attempt | OptionError
        try:
            first = self._attempt(self._runner, 0)
        except OptionError as refusal:
            if not has_sequence_first:
                raise
            first = refusal.with_traceback(None)
        else:
            # If dimension 0 counts micro-batches, the modules' inputs have not grown by the join.
            if first.agrees() or not (has_sequence_first or self._has_not_grown(first)):
                return first
        with contextlib.suppress(OptionError):
            second = self._attempt(self._runner, 1)
            if isinstance(first, OptionError) or second.agrees():
                return second
            is_better = self._has_not_grown(first) or second.misfit() < first.misfit()
            if is_better and not self._has_not_grown(second):
                return second
        if isinstance(first, OptionError):
            raise first
        return first

    def _has_not_grown(self, attempt: _Attempt) -> bool:
        is_joined = attempt.joined is not None and len(attempt.joined.ranks) > 1
        return is_joined and attempt.run.recorder.bytes_of_a_call <= self._everyone[0].bytes_of_a_call

    def _attempt(self, runner: Runner, dimension: int | None) -> _Attempt:
        """The reference is derived if there is a `dimension` along which to join the batches."""
        is_derived = dimension is not None
        reference = Reference(runner, self._guard, is_derived)
        comparison = Comparison(reference, [told.side for told in self._everyone], self._exchange)
        joined = None
        if self._batch and dimension is not None:
            comparison.require_one_model()
            joined = self._batch.join([told.items for told in self._everyone], dimension)
            self._require_something_to_see(joined)
            reference.batch = joined.replacements
            reference.sizes_of_the_batch = sizes.sizes_of_the_batch(runner.kept, joined.own_size, joined.whole_size)
        keys = {parameter.name: parameter.key for parameter in self._runner.parameters}
        comparison.gather_weights(keys, torch.device(self._guard.plan.device))
        run = reference.first_run()
        if not is_derived:
            runner.settle_models(run)
        comparison.compare_gradients(run, is_derived)
        return _Attempt(comparison, reference, run, joined)

    def _require_something_to_see(self, joined: Joined) -> None:
        """Replicas that all have the same batch get the same gradients, whatever they do or fail to do."""
        if len(joined.ranks) > 1 or len(self._everyone) == 1 or sizes.tensor_parallel_ranks(self._runner.models):
            return
        if any(story.fixed - {DROPOUT} or story.draws_outside_torch for story in self._stories):
            raise OptionError(
                "the step draws its own data, which nbdist cannot give to one process. Make the batch outside it, "
                "as in step(model, get_batch())"
            )
        if not any(story.communicates for story in self._stories):
            raise OptionError(
                "the step does not communicate, and every rank passes it the same batch, so nothing in it is parallel. "
                "Pass each rank's own batch, as in step(model, batch)"
            )

    def _is_small(self) -> bool:
        return sum(sum(told.bytes_by_depth.values()) for told in self._everyone) <= _BYTES_OF_A_SMALL_MODEL

    def _differs(self) -> bool:
        return bool(wrong_among(gradient_fits(self._comparison.gradients)))

    def _depth_to_record(self) -> int:
        """Go as deep as memory allows. The reference's activations are at most those of all ranks together."""
        depths = sorted({depth for told in self._everyone for depth in told.bytes_by_depth})
        needed = [sum(told.bytes_by_depth.get(depth, 0) for told in self._everyone) for depth in depths]
        if not self._differs():
            return EVERYTHING if self._is_small() else NOTHING
        room = min(memory.usable_bytes(torch.device("cpu")), *(told.room for told in self._everyone))
        totals = zip(depths, itertools.accumulate(needed), strict=True)
        fitting = [depth for depth, total in totals if total * _RECORDINGS_AT_ONCE <= room]
        if fitting == depths:
            return EVERYTHING
        self._remarks.append("Memory did not allow recording every module, so the cause may lie further inside.")
        return fitting[-1] if fitting else NOTHING
