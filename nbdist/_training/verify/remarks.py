"""Says what a verification has taken for the model and the batch, and what it has changed for the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import listed
from nbdist._protocol.verification import Doubts
from nbdist._torch.modules import is_compiled
from nbdist._training.verify import sizes
from nbdist._training.verify.batch import Joined
from nbdist._training.verify.comparison import Comparison
from nbdist._training.verify.randomness import DROPOUT
from nbdist._training.verify.reference import Reference
from nbdist._training.verify.running import Run, Runner


class Story(NamedTuple):
    """How the parallel step went on one rank."""

    models: list[str]
    fixed: set[str]
    unknown: set[str]
    optimizers: list[str]
    own_optimizers: list[str]
    """Those that are not torch's."""
    communicates: bool
    is_compiled: bool
    draws_outside_torch: bool
    has_strays: bool

    @classmethod
    def of(cls, runner: Runner, run: Run) -> Story:
        return cls(
            models=[model.path for model in runner.models],
            fixed=run.operators.randomness.fixed,
            unknown=run.operators.randomness.unknown,
            optimizers=[each.__name__ for each in run.optimizers],
            own_optimizers=[each.__name__ for each in run.optimizers if not each.__module__.startswith("torch.")],
            communicates=run.operators.communicates,
            is_compiled=any(is_compiled(module) for model in runner.models for module in model.modules),
            draws_outside_torch=runner.kept.draws_outside_torch,
            has_strays=bool(run.strays),
        )


def on_the_setup(stories: Sequence[Story], reference: Reference, joined: Joined | None) -> list[str]:
    """`joined` is None if the user has given the reference."""
    models = list(dict.fromkeys(path for story in stories for path in story.models))
    remarks = [f"The {'model is' if len(models) == 1 else 'models are'} {listed(models)}."]
    if joined is None:
        remarks.append(f"The reference is {listed(model.path for model in reference.runner.models)}, on rank 0.")
    elif len(joined.ranks) > 1:
        paths = listed(path.strip() for path in joined.paths)
        remarks.append(
            f"The batch is {paths}, of {name_ranks(joined.ranks)}, joined along dimension {joined.dimension}."
        )
    elif len(stories) > 1:
        remarks.append(
            "Every rank has the same batch. If they are to split the data, give each its own: "
            "a missing average of their gradients cannot show otherwise."
        )
    if joined is None and reference.is_alone:
        remarks.append("It ran with a world size of 1, since it communicates.")
    settings = list(dict.fromkeys(f"`{setting.name}` = {setting.value}" for setting in reference.settings))
    if settings:
        remarks.append(f"One process had {', '.join(settings)}.")
    return remarks


def on_the_runs(stories: Sequence[Story], reference: Run, comparison: Comparison) -> list[str]:
    fixed = reference.operators.randomness.fixed.union(*(story.fixed for story in stories))
    remarks = []
    if DROPOUT in fixed:
        remarks.append("Dropout was off on both sides, so the seeds of its masks were not checked.")
    if fixed - {DROPOUT}:
        drawn = listed(sorted(fixed - {DROPOUT}))
        remarks.append(f"On both sides {drawn} gave a fixed value, which hides any mistake that needs unequal draws.")
    if any(story.draws_outside_torch for story in stories):
        remarks.append("NumPy's and Python's generators had the same seed everywhere.")
    optimizers = [name for story in stories for name in story.optimizers]
    if optimizers:
        remarks.append(f"The step of {listed(optimizers)} was skipped on both sides, and so not checked.")
    if any(story.is_compiled for story in stories):
        remarks.append("Compiled modules ran eagerly, so their kernels were not checked.")
    if comparison.only_on_some_ranks:
        names = listed(comparison.only_on_some_ranks, 3)
        remarks.append(f"Only some ranks train their copies of {names}, so only those were compared.")
    if comparison.unused:
        remarks.append(f"Neither side gives {listed(comparison.unused, 3)} a gradient.")
    return remarks


def doubts_about(stories: Sequence[Story], reference: Reference, run: Run, joined: Joined | None) -> Doubts:
    models = reference.runner.models
    changed = {setting.name for setting in reference.settings}
    heads = sizes.counts_of_heads(models) if reference.is_alone else []
    with_own_batches = [rank for rank in sizes.tensor_parallel_ranks(models) if joined and rank in joined.ranks]
    modules = [(model.names[id(each)], each) for model in models for each in model.modules if id(each) in model.names]
    return Doubts(
        scales_by=reference.size_among(run.operators.scalars),
        scales_sums_by=reference.size_among(run.operators.scalars_after_sums),
        counts_of_heads=tuple(name for name in heads if name.rpartition(".")[2] not in changed),
        draws_outside_torch=any(story.draws_outside_torch for story in stories),
        own_optimizer=next((name for story in stories for name in story.own_optimizers), ""),
        joined_along=joined.dimension if joined and len(joined.ranks) > 1 else None,
        sequence_first=tuple(name for name, each in modules if not vars(each).get("batch_first", True)),
        batch_norms=tuple(name for name, each in modules if "BatchNorm" in type(each).__name__),
        split_ranks_with_own_batches=tuple(with_own_batches) if len(with_own_batches) > 1 else (),
    )
