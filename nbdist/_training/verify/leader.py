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
from nbdist._training.verify import memory, remarks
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
    room: int


class _Attempt(NamedTuple):
    comparison: Comparison
    reference: Reference
    run: Run
    joined: Joined | None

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

    def compare_gradients(self, against: Callable[[], Runner] | None) -> int:
        """Return the depth of modules down to which the activations are to be recorded."""
        self._require_gradients()
        with self._working_alone():
            attempt = self._attempt(against(), None) if against else self._best_derived_attempt()
        self._comparison, reference, run, joined = attempt

        unknown = run.operators.randomness.unknown.union(*(story.unknown for story in self._stories))
        if unknown and self._differs():
            raise OptionError(
                f"the step draws random numbers with {listed(sorted(unknown))}, which nbdist cannot make the same on "
                "both sides. Draw them before the step, as a part of the batch"
            )
        self._remarks = remarks.on_the_setup(self._stories, reference, joined)
        self._remarks += remarks.on_the_runs(self._stories, run, self._comparison.only_on_some_ranks)
        self._gathers = run.operators.gathers
        self._doubts = remarks.doubts_about(self._stories, reference, run)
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

    def _best_derived_attempt(self) -> _Attempt:
        """Recurrent layers and nn.Transformer take the sequence first by default. Then the values decide."""
        modules = (module for model in self._runner.models for module in model.modules)
        if all(vars(module).get("batch_first", True) for module in modules):
            return self._attempt(self._runner, 0)
        attempts = []
        refusals = []
        for dimension in (0, 1):
            try:
                attempts.append(self._attempt(self._runner, dimension))
            except OptionError as refusal:
                refusals.append(str(refusal))
            if attempts and not wrong_among(gradient_fits(attempts[-1].comparison.gradients)):
                return attempts[-1]
        if not attempts:
            raise OptionError(refusals[0])
        return min(attempts, key=_Attempt.misfit)

    def _attempt(self, runner: Runner, dimension: int | None) -> _Attempt:
        """The reference is derived if there is a `dimension` along which to join the batches."""
        is_derived = dimension is not None
        reference = Reference(runner, self._guard, is_derived)
        comparison = Comparison(reference, [told.side for told in self._everyone], self._exchange)
        joined = None
        if self._batch and dimension is not None:
            comparison.require_one_model()
            if any(story.fixed - {DROPOUT} for story in self._stories) and not self._batch.has_tensors:
                raise OptionError("the step draws its own data. Make the batch first, and pass it: step(model, batch)")
            joined = self._batch.join([told.items for told in self._everyone], dimension)
            reference.batch = joined.replacements
        keys = {parameter.name: parameter.key for parameter in self._runner.parameters}
        comparison.gather_weights(keys, torch.device(self._guard.plan.device))
        run = reference.first_run()
        if not is_derived:
            runner.settle_models(run)
        comparison.compare_gradients(run, is_derived)
        return _Attempt(comparison, reference, run, joined)

    def _is_small(self) -> bool:
        return sum(sum(told.bytes_by_depth.values()) for told in self._everyone) <= _BYTES_OF_A_SMALL_MODEL

    def _differs(self) -> bool:
        return bool(wrong_among(gradient_fits(self._comparison.gradients)))

    def _depth_to_record(self) -> int:
        """Go as deep as memory allows. The reference's activations are at most those of all ranks together."""
        depths = sorted({depth for told in self._everyone for depth in told.bytes_by_depth})
        sizes = [sum(told.bytes_by_depth.get(depth, 0) for told in self._everyone) for depth in depths]
        if not self._differs():
            return EVERYTHING if self._is_small() else NOTHING
        room = min(memory.usable_bytes(torch.device("cpu")), *(told.room for told in self._everyone))
        totals = zip(depths, itertools.accumulate(sizes), strict=True)
        fitting = [depth for depth, total in totals if total * _RECORDINGS_AT_ONCE <= room]
        if fitting == depths:
            return EVERYTHING
        self._remarks.append("Memory did not allow recording every module, so the cause may lie further inside.")
        return fitting[-1] if fitting else NOTHING
