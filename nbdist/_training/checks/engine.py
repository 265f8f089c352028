"""Runs the checks in each cell or script, and sends their facts to the coordinator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from nbdist._guard.guard import Guard
from nbdist._protocol.observations import Fact, Observed
from nbdist._protocol.requests import Code
from nbdist._torch.autograd import in_backward
from nbdist._torch.cuda_streams import is_capturing
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check, Policy
from nbdist._training.checks.catalog import checks_for
from nbdist._training.checks.naming import Namer, Search
from nbdist._training.checks.weights.ddp_history import DdpHistories
from nbdist._training.checks.weights.origins import Origins
from nbdist._training.loaders import Loaders
from nbdist._training.steps import Steps

_SECONDS_BETWEEN_MESSAGES = 3.0
_SECONDS_FOR_THE_GPU_AT_THE_END = 1.0
_SECONDS_BETWEEN_POLLS = 0.001

Send = Callable[[Observed], None]


class CheckEngine:
    def __init__(self, guard: Guard, steps: Steps, loaders: Loaders, search: Search, send: Send) -> None:
        self._guard = guard
        self._steps = steps
        self._loaders = loaders
        self._send = send
        self._namer = Namer(search)
        self._ddp_histories = DdpHistories()
        self._origins = Origins()
        self._ending: _Run | None = None
        """The run whose code has ended, while its cell waits for its last operations."""

    def install(self) -> None:
        self._ddp_histories.install(AT_RISK)
        events.cell_ends.subscribe(self._end_cell, AT_RISK)

    @contextlib.contextmanager
    def checking(self, number: int, work: Code) -> Iterator[None]:
        """Check the user's code in the block, under the policy and with the ignored codes that `work` has."""
        policy = Policy.STOP if work.check else Policy.WARN
        passes = self._loaders.of_the_cell
        cell = Cell(number, self._guard, self._steps, passes, self._namer, self._ddp_histories, self._origins)
        run = _Run(cell, policy, self._send)
        try:
            run.begin(checks_for(policy, work.ignore))
            yield
            if policy is Policy.STOP:
                run.judge_the_end()
        finally:
            self._ending = run
            run.close()

    def _end_cell(self, error: BaseException | None) -> None:
        run = self._ending
        self._ending = None
        if run is not None:
            run.send_the_last_facts(has_failed=error is not None)


class _Run:
    """The checks of one cell."""

    def __init__(self, cell: Cell, policy: Policy, send: Send) -> None:
        self._cell = cell
        self._guard = cell.guard
        self._policy = policy
        self._send = send
        self._checks: list[Check] = []
        self._sent: tuple[Fact, ...] = ()
        self._reported_at = cell.began

    def begin(self, kinds: list[type[Check]]) -> None:
        cell = self._cell
        if self._policy is Policy.STOP:
            cell.keep(events.waiting.intercept(cell.verdicts.poll_for_blame))
        for kind in kinds:
            self._checks.append(kind(cell))
        if self._checks:
            cell.keep(events.before_step.subscribe(self._report_if_due, AT_RISK))

    def judge_the_end(self) -> None:
        """Finish the cell early, while a check that stops can still make it fail."""
        self._guard.finish_cell()
        verdicts = self._cell.verdicts
        if verdicts.is_settled or self._guard.broken or self._guard.released:
            return
        self._cell.finished.emit()
        verdicts.raise_if_blamed()

    def close(self) -> None:
        self._cell.cancel_subscriptions()
        if self._policy is Policy.STOP:
            self._cell.verdicts.leave()
        for check in self._checks:
            check.close()
        if self._policy is Policy.STOP:
            self._cell.verdicts.raise_again()

    def send_the_last_facts(self, has_failed: bool) -> None:
        """Report at the cell's end. After a fault nothing is sampled: ranks differ in step, and the GPU may hang."""
        gpu = self._guard.gpu
        is_gpu_busy = gpu is not None and gpu.busy
        if not (has_failed or self._guard.broken or is_gpu_busy):
            if self._policy is Policy.WARN:
                self._cell.finished.emit()
            self._await_readbacks()
        self._report()

    def _report_if_due(self, optimizer: object) -> None:
        if time.monotonic() - self._reported_at < _SECONDS_BETWEEN_MESSAGES or in_backward() or is_capturing():
            return
        if self._readbacks_are_valid():
            self._cell.readbacks.read_ready()
        self._report()

    def _await_readbacks(self) -> None:
        readbacks = self._cell.readbacks
        deadline = time.monotonic() + _SECONDS_FOR_THE_GPU_AT_THE_END
        while self._readbacks_are_valid():
            readbacks.read_ready()
            if readbacks.is_empty or time.monotonic() > deadline:
                return
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _readbacks_are_valid(self) -> bool:
        """Whether NCCL is unharmed. What a GPU computes after an abort is garbage."""
        gpu = self._guard.gpu
        return gpu is None or not gpu.frozen

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        facts = tuple(fact for check in self._checks for fact in check.facts())
        if facts != self._sent:
            self._sent = facts
            self._send(Observed(self._guard.plan.rank, self._cell.number, facts))
