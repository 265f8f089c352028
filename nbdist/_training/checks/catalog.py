"""All the checks."""

from __future__ import annotations

from collections.abc import Collection

from nbdist._training.checks.base import Check, Policy
from nbdist._training.checks.checkpoints.loads import PartialLoadCheck
from nbdist._training.checks.checkpoints.saves import LostShardCheck
from nbdist._training.checks.crossed import CrossedCheck
from nbdist._training.checks.data.same_data import SameDataCheck
from nbdist._training.checks.data.same_order import SameOrderCheck
from nbdist._training.checks.data.splits import DroppedDataCheck
from nbdist._training.checks.data.workers import WorkersCheck
from nbdist._training.checks.diverged.comparing import DivergenceCheck
from nbdist._training.checks.diverged.copies import CopiesCheck
from nbdist._training.checks.diverged.drift import DriftCheck
from nbdist._training.checks.nan.check import NanCheck
from nbdist._training.checks.nan.in_weights import NanInWeightsCheck
from nbdist._training.checks.stale_optimizer import StaleOptimizerCheck
from nbdist._training.checks.wrapped_twice import WrappedTwiceCheck

CHECKS: tuple[type[Check], ...] = (
    NanCheck,  # first, since a NaN on one rank is a divergence too
    DivergenceCheck,
    NanInWeightsCheck,
    DriftCheck,
    CopiesCheck,
    LostShardCheck,
    PartialLoadCheck,
    SameDataCheck,
    WorkersCheck,
    DroppedDataCheck,
    SameOrderCheck,
    StaleOptimizerCheck,
    WrappedTwiceCheck,
    CrossedCheck,
)


def checks_for(policy: Policy, ignored: Collection[str]) -> list[type[Check]]:
    return [kind for kind in CHECKS if kind.code not in ignored and kind.policy in (Policy.WARN, policy)]
