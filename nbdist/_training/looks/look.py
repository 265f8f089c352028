"""The one way in which a peek, a watch, a pull and a diff evaluate an expression."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._process.frames import PACKAGE
from nbdist._process.scope import Expression
from nbdist._protocol.requests import GIVEN_UP
from nbdist._torch import compiler, dispatch_modes, stacks
from nbdist._training import events, main_thread
from nbdist._training.looks import holders, stand_ins
from nbdist._training.looks.operators import BACKWARD, COMMUNICATES, TensorChanges
from nbdist._training.looks.reach import Code, Reach
from nbdist._training.looks.roots import is_inert, roots_of
from nbdist._training.looks.snapshot import Snapshot, keeping_shards

_STEPS = "a step of an optimizer or scheduler would change the run. Use a cell, after %dist_pause if need be"
_SECONDS_FOR_A_CHANGE_TO_END = 30.0  # one that takes longer may be waiting for the main thread

_evaluating: set[int] = set()
"""The threads that are in an expression."""


class _Stop(BaseException):
    """Ends an expression, even if it catches every Exception."""


class Look:
    """Evaluates expressions, and at the end of the `with` block puts back whatever they have changed.

    A value may be a part of the run, so use it inside the block. What could not be put back raises an OptionError.
    """

    def __init__(
        self, may_communicate: bool = False, hold: Callable[[], None] | None = None, seconds: float = math.inf
    ) -> None:
        """Beside a running cell, `hold` is called before the first change, and must stop the main thread."""
        self.is_evaluating = False
        self._may_communicate = may_communicate
        self._hold = hold
        self._deadline = time.monotonic() + seconds
        self._undo: list[Callable[[], object]] = []
        self._snapshots: list[Snapshot] = []
        self._tensors: list[TensorChanges] = []
        self._has_random_state = False
        self._is_abandoned = False
        self._lock = threading.RLock()
        self._changing = threading.Lock()
        """Held during a change to the run that `abandon` must not overtake."""

    def __enter__(self) -> Look:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._put_back()
        except KeyboardInterrupt:  # the stop button must not leave half of it undone
            self._put_back()
            raise
        if self._is_abandoned:  # the run has gone on, so the block may have read a mixture of two steps
            raise OptionError(GIVEN_UP)

    def abandon(self) -> None:
        """From another thread: put the state back now, so that the run can go on. The look then changes nothing more.

        The expression never goes on. The caller's own use of a value, such as pickling it, is left to end.
        """
        self._is_abandoned = True
        self._changing.acquire(timeout=_SECONDS_FOR_A_CHANGE_TO_END)
        self._put_back()

    @property
    def has_changed_something(self) -> bool:
        return any(self._tensors) or any(snapshot.changes() for snapshot in self._snapshots)

    def evaluate(self, expression: Expression, variables: dict[str, Any]) -> Any:
        roots = roots_of(expression, variables)
        if not roots and self._deadline == math.inf:
            return eval(expression.code, variables)
        with contextlib.ExitStack() as stack:
            runs_code = not all(map(is_inert, roots))
            if runs_code:
                # A pause or a debugger would set its own trace function, which the end of the look would then remove.
                stack.enter_context(main_thread.deferring())
                self.hold_main_thread()
                stack.enter_context(self._keeping_objects(expression, variables))
            if roots:
                stack.enter_context(self._keeping_tensors())
            return self._run(expression, variables, is_traced=runs_code or self._deadline < math.inf)

    def _run(self, expression: Expression, variables: dict[str, Any], is_traced: bool) -> Any:
        earlier_trace = sys.gettrace()
        earlier_profile = sys.getprofile()
        try:
            self.is_evaluating = True
            if is_traced:
                sys.settrace(self._trace)
            if self._hold is not None:
                sys.setprofile(self._profile)
            return eval(expression.code, variables)
        except _Stop as stop:
            reason = stop.args[0]
        finally:
            if self._hold is not None:
                sys.setprofile(earlier_profile)
            if is_traced:
                sys.settrace(earlier_trace)
            self.is_evaluating = False
            self._stay_if_abandoned()
        raise OptionError(reason)

    def _put_back(self) -> None:
        """Undo the changes. Each undo is dropped only once it has run, so an interrupted call can be made again."""
        with self._lock:
            while self._undo:
                self._undo[-1]()
                self._undo.pop()
            self._snapshots.clear()  # or the run's tensors would live until the next garbage collection
            self._tensors.clear()

    def hold_main_thread(self) -> None:
        if self._hold is not None:
            self._hold()
        self._stay_if_abandoned()

    def _stay_if_abandoned(self) -> None:
        """Block for good if the run has gone on, since not even the user's `finally` blocks may run then."""
        if self._is_abandoned:
            with contextlib.suppress(RuntimeError):  # it was not held
                self._changing.release()
            threading.Event().wait()

    def _keep(self, snapshot: Snapshot) -> None:
        with self._changing:
            self._stay_if_abandoned()
            self._snapshots.append(snapshot)
            self._undo.append(snapshot.put_back)

    def _keep_random_state(self) -> None:
        if not self._has_random_state:
            self._has_random_state = True
            self._keep(Snapshot(holders.global_generators()))

    @contextlib.contextmanager
    def _keeping_objects(self, expression: Expression, variables: dict[str, Any]) -> Iterator[None]:
        roots = roots_of(expression, variables)  # anew, since the main thread may have moved on before it was held
        has_iterators = _has_iterators(roots)
        if has_iterators:  # a stand-in goes into whatever holds the iterator, so that has to be found too
            roots.append(Code(expression.code, variables))
        found = Reach(roots)
        snapshot = Snapshot.of(found)
        self._keep_random_state()
        self._keep(snapshot)
        if self._may_communicate:
            shards = contextlib.ExitStack()
            self._undo.append(shards.close)
            shards.enter_context(keeping_shards(found.modules()))
        with contextlib.ExitStack() as stack:
            with self._changing:
                self._stay_if_abandoned()
                self._undo.append(stack.close)  # in case the expression never ends
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                # Compiled kernels pass no operator, and each new graph would count against torch's limit.
                stack.enter_context(compiler.forcing_eager())
                stack.enter_context(stand_ins.standing_in(found, snapshot))
            if has_iterators and _has_iterators(roots_of(expression, variables)):  # as in a tuple
                raise OptionError(stand_ins.USES_AN_ITERATOR)
            yield

    @contextlib.contextmanager
    def _keeping_tensors(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        changes = TensorChanges(self._before_operator, self._may_communicate, has_own_graphs=is_main)
        self._tensors.append(changes)
        self._undo.append(changes.put_back)
        with contextlib.ExitStack() as stack:
            _evaluating.add(threading.get_ident())
            stack.callback(_evaluating.discard, threading.get_ident())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            # Inside the loop's autocast, the run would otherwise reuse the weights that the expression has cast.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(changes.following(self._run_operator))
            yield

    def _run_operator(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """An operator that only reads may wait for a GPU for good, so only the others delay `abandon`."""
        may_change = dispatch_modes.draws_random_numbers(operator) or dispatch_modes.written_arguments(operator)
        if self._hold is None or not may_change:
            return operator(*arguments, **named)
        with self._changing:
            self._stay_if_abandoned()
            return operator(*arguments, **named)

    def _before_operator(self, draws_random_numbers: bool) -> None:
        self._stay_if_abandoned()
        if time.monotonic() > self._deadline:
            raise _Stop(GIVEN_UP)
        if draws_random_numbers:
            self.hold_main_thread()
            self._keep_random_state()

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        """Stay as soon as a blocked call returns. The rest of its line might change something."""
        if self._is_abandoned and not frame.f_code.co_filename.startswith(PACKAGE):
            self._stay_if_abandoned()

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE):
            return None
        self._stay_if_abandoned()
        if time.monotonic() > self._deadline:
            raise _Stop(GIVEN_UP)
        if not file.startswith(stacks.FOLDER):
            return self._trace if self._deadline < math.inf else None
        # A collective is refused by its operator. But what torch changes on the way to one could not be put back.
        if not self._may_communicate and stacks.prepares_a_collective(file, frame.f_code.co_name):
            raise _Stop(COMMUNICATES)
        return None


def is_looking() -> bool:
    """Whether this thread is evaluating the expression of a look."""
    return threading.get_ident() in _evaluating


def _has_iterators(values: list[Any]) -> bool:
    return any(stand_ins.is_one_way(type(value)) for value in values)


def refuse_training() -> None:
    """Have a backward pass or a step end the expression that has begun it."""
    events.backward.intercept(functools.partial(_stop_if_looking, BACKWARD))
    events.step_call.intercept(functools.partial(_stop_if_looking, _STEPS))


def _stop_if_looking(reason: str, subject: object) -> None:
    if is_looking():
        raise _Stop(reason)
