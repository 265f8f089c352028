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
from nbdist._training.looks.stopping_places import StoppingPlaces
from nbdist._training.looks.suspension import Suspension

_STEPS = "a step of an optimizer or scheduler would change the run. Use a cell, after %dist_pause if need be"
_IMPORT = ("<frozen importlib._bootstrap>", "_find_and_load")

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
        self.is_importing = False
        self.is_given_up = False
        self.seconds_waited = 0.0
        """How long the user's code has run without using the CPU."""
        self._may_communicate = may_communicate
        self._hold = hold
        self._deadline = time.monotonic() + seconds
        self._undo: list[Callable[[], object]] = []
        self._snapshots: list[Snapshot] = []
        self._tensors: list[TensorChanges] = []
        self._has_random_state = False
        self._lock = threading.RLock()
        self._suspension = Suspension()
        self._stopping_places = StoppingPlaces()
        self._keep_anew: Callable[[], None] = lambda: None

    def __enter__(self) -> Look:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._put_back()
        except KeyboardInterrupt:  # the stop button must not leave half of it undone
            self._put_back()
            raise
        if self._suspension.has_happened and error is None:  # the block may have read a mixture of two steps
            raise OptionError(GIVEN_UP)

    def suspend(self, release: Callable[[], None]) -> None:
        """From another thread: put the state back now, and `release` the main thread, since the look takes too long.

        An expression that is blocked may hold locks, so it must unwind when it wakes. It first takes hold of the
        run again, so that what it changes on its way out can be undone too.
        """
        self.is_given_up = True
        self._deadline = 0.0
        with self._suspension.under_way():
            try:
                self._put_back()
            finally:
                release()

    def end_early(self) -> None:
        """From another thread: end an expression that the main thread is evaluating. Repeat this until it has ended."""
        self._deadline = 0.0
        main_thread.interrupt_with(self._end_at)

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
            if runs_code:
                stack.enter_context(self._timing_waits())
            self._keep_anew = functools.partial(self._keep_again, expression, variables, list(self._tensors))
            stack.callback(setattr, self, "_keep_anew", lambda: None)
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
            self.is_importing = False
            self._stopping_places.clear()
        raise OptionError(reason)

    @contextlib.contextmanager
    def _timing_waits(self) -> Iterator[None]:
        earlier = time.monotonic() - time.thread_time()
        try:
            yield
        finally:
            self.seconds_waited += time.monotonic() - time.thread_time() - earlier

    def _put_back(self) -> None:
        """Undo the changes. Each undo is dropped only once it has run, so an interrupted call can be made again."""
        with self._lock:
            while self._undo:
                self._undo[-1]()
                self._undo.pop()
            self._snapshots.clear()  # or the run's tensors would live until the next garbage collection
            self._tensors.clear()

    def hold_main_thread(self) -> None:
        if self._hold is None or self._suspension.is_held_off:
            return
        if self.is_evaluating:
            self._resume()
        elif self._suspension.has_happened:
            raise OptionError(GIVEN_UP)
        self._hold()

    def _resume(self) -> None:
        self._suspension.end(self._keep_anew)

    def _keep_again(self, expression: Expression, variables: dict[str, Any], tensors: list[TensorChanges]) -> None:
        """Hold the main thread, and note the state as it is now, after a suspension."""
        assert self._hold is not None
        while True:
            with contextlib.suppress(OptionError):  # it has waited for a while, and the thread cannot go on without
                self._hold()
                break
        found, _ = _reach_of(expression, variables)
        snapshot = Snapshot.of(found, [*holders.global_generators(), holders.streams()])
        self._undo.append(snapshot.put_back)
        self._stand_in(found, snapshot, contextlib.ExitStack())
        self._undo += [changes.put_back for changes in tensors]

    def _keep(self, snapshot: Snapshot) -> None:
        with self._suspension.held_off() as is_suspended:
            if is_suspended:
                raise OptionError(GIVEN_UP)
            self._snapshots.append(snapshot)
            self._undo.append(snapshot.put_back)

    def _keep_random_state(self) -> None:
        if not self._has_random_state:
            self._has_random_state = True
            self._keep(Snapshot(holders.global_generators()))

    @contextlib.contextmanager
    def _keeping_objects(self, expression: Expression, variables: dict[str, Any]) -> Iterator[None]:
        # Its roots are found anew, since the main thread may have moved on before it was held.
        found, has_iterators = _reach_of(expression, variables)
        snapshot = Snapshot.of(found, [holders.streams()])
        self._keep_random_state()
        self._keep(snapshot)
        if self._may_communicate:
            shards = contextlib.ExitStack()
            self._undo.append(shards.close)
            shards.enter_context(keeping_shards(found.modules()))
        stack = contextlib.ExitStack()
        try:
            with self._suspension.held_off() as is_suspended:
                if is_suspended:
                    raise OptionError(GIVEN_UP)
                self._stand_in(found, snapshot, stack)
            if has_iterators and _has_iterators(roots_of(expression, variables)):  # as in a tuple
                raise OptionError(stand_ins.USES_AN_ITERATOR)
            yield
        finally:
            with self._lock:  # a suspension may be closing it too
                stack.close()

    def _stand_in(self, found: Reach, snapshot: Snapshot, stack: contextlib.ExitStack) -> None:
        self._undo.append(stack.close)  # in case the expression never ends
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        # Compiled kernels pass no operator, and each new graph would count against torch's limit.
        stack.enter_context(compiler.forcing_eager())
        stack.enter_context(stand_ins.standing_in(found, snapshot))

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
            run = dispatch_modes.run_operator if self._hold is None else self._run_beside_the_cell
            stack.enter_context(changes.following(run))
            yield

    def _run_beside_the_cell(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """An operator that only reads may wait for a GPU for good, so only the others delay a suspension."""
        may_change = dispatch_modes.draws_random_numbers(operator) or dispatch_modes.written_arguments(operator)
        if not may_change or self._suspension.is_held_off:
            return operator(*arguments, **named)
        while True:
            with self._suspension.held_off() as is_suspended:
                if not is_suspended:
                    return operator(*arguments, **named)
            self._end_if_overdue()

    def _before_operator(self, draws_random_numbers: bool) -> None:
        if self._suspension.is_held_off:
            return
        self._end_if_overdue()
        if draws_random_numbers:
            self.hold_main_thread()
            self._keep_random_state()

    def _end_if_overdue(self) -> None:
        self._resume()
        if time.monotonic() > self._deadline and not self.is_importing:
            self.is_given_up = True
            raise _Stop(GIVEN_UP)

    def _end_at(self, frame: FrameType) -> None:
        if self.is_evaluating and not (frame.f_code.co_filename.startswith(PACKAGE) or self._suspension.is_held_off):
            self._end_if_overdue()

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        """Resume as soon as a blocked call returns. The rest of its line might change something."""
        if self._suspension.has_happened and not frame.f_code.co_filename.startswith(PACKAGE):
            self._resume()

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE) or self._suspension.is_held_off:
            return None
        self._resume()
        if time.monotonic() > self._deadline and self._stopping_places.is_one(frame, event):
            self._end_if_overdue()
        if (file, frame.f_code.co_name) == _IMPORT:
            return self._let_import()
        if not file.startswith(stacks.FOLDER):
            return self._trace if self._deadline < math.inf else None
        # A collective is refused by its operator. But what torch changes on the way to one could not be put back.
        if not self._may_communicate and stacks.prepares_a_collective(file, frame.f_code.co_name):
            raise _Stop(COMMUNICATES)
        return None

    def _let_import(self) -> Any:
        """Follow nothing until the import has ended. Many libraries can never be imported again if it is cut short.

        Return the trace function for the import's own frame.
        """
        profile = sys.getprofile()

        def until_it_returns(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                self.is_importing = False
                sys.settrace(self._trace)
                sys.setprofile(profile)
            return until_it_returns

        self.is_importing = True
        sys.settrace(lambda *_: None)  # without any, Python would not call that of the frame either
        sys.setprofile(None)
        return until_it_returns


def is_looking() -> bool:
    """Whether this thread is evaluating the expression of a look."""
    return threading.get_ident() in _evaluating


def _reach_of(expression: Expression, variables: dict[str, Any]) -> tuple[Reach, bool]:
    """Return what the expression can reach, and whether it names an iterator."""
    roots = roots_of(expression, variables)
    has_iterators = _has_iterators(roots)
    if has_iterators:  # a stand-in goes into whatever holds the iterator, so that has to be found too
        roots.append(Code(expression.code, variables))
    return Reach(roots), has_iterators


def _has_iterators(values: list[Any]) -> bool:
    return any(stand_ins.is_one_way(type(value)) for value in values)


def refuse_training() -> None:
    """Have a backward pass or a step end the expression that has begun it."""
    events.backward.intercept(functools.partial(_stop_if_looking, BACKWARD))
    events.step_call.intercept(functools.partial(_stop_if_looking, _STEPS))


def _stop_if_looking(reason: str, subject: object) -> None:
    if is_looking():
        raise _Stop(reason)
