"""Answers the coordinator on a rank of `nbdist run`, which has not imported torch when its script begins.

So whatever the script first puts into `os.environ` takes effect, as under torchrun. When the script's own import of
torch ends, this makes the rank's real service, which takes the running script on, and passes every request to it.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import importlib
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist._errors import OptionError
from nbdist._process import after_import, borrowed_frames, event_loops, stack_copies, threads
from nbdist._process.frames import stack_of
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Failure, Snapshot
from nbdist._protocol.scripts import Script, Standalone
from nbdist._protocol.training import Progress, Turn
from nbdist._rank import child_processes
from nbdist._rank.evidence import tracebacks
from nbdist._rank.scripts import interpreter
from nbdist._rank.scripts.standalone import StandaloneScript
from nbdist._rank.uplink import Uplink

if TYPE_CHECKING:
    from nbdist._rank.scripts.script_service import ScriptService

_WAKES_THE_MAIN_THREAD = signal.SIGIO  # as in main_thread.py, which takes it over
_SECONDS_FOR_THE_MAIN_THREAD = 60.0


class WaitingService:
    def __init__(
        self, start: hosts.StartRank, scratch: Path, uplink: Uplink, kernel: Any, environment: dict[str, str]
    ) -> None:
        self._start = start
        self._scratch = scratch
        self._uplink = uplink
        self._kernel = kernel
        self._environment = environment
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._shell_variables = dict(self._namespace)
        self._script = StandaloneScript(start.plan, scratch, uplink, self._namespace, environment)
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._our_threads = set(threading.enumerate())
        self._service: ScriptService | None = None
        self._first_repair: rq.Repair | None = None
        self._running: rq.RunCell | None = None
        self._cell = 0
        self._stopped_cell = 0
        self._error: BaseException | None = None
        self._handlers_at_first: dict[int, Any] = {}
        self._was_adopted = threading.Event()
        self._lock = threading.Lock()
        """Keeps the control thread's requests from falling between this service and the real one."""
        self._missed: list[rq.UrgentRequest] = []
        """The requests that the real service must still hear of."""
        child_processes.note_pools_port(None)

    # What the engine calls

    @property
    def peeker(self) -> Any:
        return self._require_service().peeker

    @property
    def pauser(self) -> Any:
        return self._require_service().pauser

    def outside_cells(self) -> contextlib.AbstractContextManager[None]:
        return self._service_for_cells().outside_cells()

    async def answer(
        self, request: rq.MainThreadRequest, buffers: Sequence[memoryview]
    ) -> tuple[object, Sequence[memoryview]]:
        """On the main thread."""
        match request:
            case rq.Ping():
                pass
            case rq.AwaitScript(repair):
                self._first_repair = repair
                return rq.Repaired(), ()
            case rq.RunCell(cell) if cell <= self._cell:
                pass  # sent again, because the controller died
            case rq.RunCell(_, Script(standalone=Standalone() as standalone) as script):
                self._run(request, script, standalone)
            case rq.Quit() if self._service is None:
                atexit._run_exitfuncs()
            case _:
                return await self._service_for_cells().answer(request, buffers)
        return None, ()

    def answer_urgent(self, request: rq.UrgentRequest) -> object:
        """On the control thread."""
        if isinstance(request, rq.HandlesSigterm):
            return callable(signal.getsignal(signal.SIGTERM))
        with self._lock:
            if self._service is None:
                return self._answer_without_torch(request)
        return self._service.answer_urgent(request)

    # Before torch

    def _answer_without_torch(self, request: rq.UrgentRequest) -> object:
        match request:
            case rq.Observe():
                return self._snapshot()
            case rq.HasName(name):
                return name in self._namespace
            case rq.Answer(text):
                self._uplink.answer(text)
            case rq.Interrupt(cell):
                self._stopped_cell = cell
                if self._running and cell == self._cell:
                    threads.signal_main_thread(signal.SIGINT)
            case rq.Freeze() | rq.Release():
                self._missed.append(request)
            case rq.Hold():
                return Progress()
            case rq.Pause():
                return Turn({}, False)
        return None

    def _snapshot(self) -> Snapshot:
        is_running = self._running is not None
        try:
            stack = stack_of(stack_copies.innermost_frames().get(threads.main_thread_id())) if is_running else ()
        finally:
            borrowed_frames.give_back()
        return Snapshot(self._uplink.rank, self._cell, free=is_running, stack=stack, prompt=self._uplink.prompt)

    def _require_service(self) -> ScriptService:
        if self._service is None:
            raise OptionError("the script has not imported torch yet")
        return self._service

    # The script

    def _run(self, request: rq.RunCell, script: Script, standalone: Standalone) -> None:
        self._running = request
        self._cell = request.cell
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(_WAKES_THE_MAIN_THREAD, lambda *_: self._adopt())
        self._handlers_at_first = interpreter.signal_handlers()
        self._script.run(script, standalone, self._watching_for_torch, lambda error: self._report(request, error))

    @contextlib.contextmanager
    def _watching_for_torch(self) -> Iterator[None]:
        if self._stopped_cell == self._cell:
            raise KeyboardInterrupt
        cancel = after_import.register("torch", self._on_torch)
        try:
            yield
        finally:
            cancel()

    def _on_torch(self) -> None:
        """Have the real service adopt the script. This runs on the thread whose import of torch has just ended."""
        if os.getpid() != self._pid:  # a forked child is no rank
            return
        with self._script.as_the_rank():
            _import_the_service()
        if threading.current_thread() is threading.main_thread():
            self._adopt()
        else:
            # Only the main thread may install signal handlers. Its imports of torch must not wait for this thread's.
            vars(sys.modules["torch"].__spec__)["_initializing"] = False
            threads.signal_main_thread(_WAKES_THE_MAIN_THREAD)
            self._was_adopted.wait(_SECONDS_FOR_THE_MAIN_THREAD)

    def _adopt(self) -> None:
        """Make the real service in the middle of the script, and leave the script's own settings as they are."""
        request = self._running
        if request is None or self._was_adopted.is_set():
            return
        assert self._first_repair is not None
        own_handlers = {}
        for number, handler in interpreter.signal_handlers().items():
            if handler != self._handlers_at_first.get(number):
                own_handlers[number] = handler
        own_threads = [thread.ident or 0 for thread in threading.enumerate() if thread not in self._our_threads]
        try:
            with self._script.as_the_rank(), event_loops.as_running(self._loop):
                service = self._service or self._make_service()
                service.adopt(request, self._first_repair, self._script, own_threads)
        finally:
            for number, handler in own_handlers.items():
                signal.signal(number, handler)
            self._was_adopted.set()
        self._switch_to(service)
        if self._stopped_cell == self._cell:
            service.answer_urgent(rq.Interrupt(self._cell))

    def _report(self, request: rq.RunCell, error: BaseException | None) -> None:
        self._running = None
        if self._service:
            self._service.end_script(request, error)
            return
        self._error = error
        failure: Failure | None = None
        if error is not None:
            was_interrupted = self._stopped_cell == self._cell or isinstance(error, KeyboardInterrupt)
            failure = tracebacks.describe(error, "interrupted" if was_interrupted else "")
        self._uplink.send(hosts.Ended(self._uplink.rank, self._cell, failure, self._snapshot(), None))

    # The real service

    def _service_for_cells(self) -> ScriptService:
        """Return the real service. A kept job goes on with cells, also on a rank where no script has imported torch."""
        if self._service is None:
            service = self._make_service()
            service.take_over_after(self._cell, self._error, self._script)
            self._switch_to(service)
            return service
        return self._service

    def _make_service(self) -> ScriptService:
        from nbdist._rank.scripts.script_service import ScriptService

        return ScriptService(
            self._start, self._scratch, self._uplink, self._kernel, self._environment, self._shell_variables
        )

    def _switch_to(self, service: ScriptService) -> None:
        with self._lock:
            for request in self._missed:
                service.answer_urgent(request)
            self._missed.clear()
            self._service = service


def _import_the_service() -> None:
    """Import every module that adopting a script needs.

    The main thread may adopt it in a signal handler, while its own `import torch` waits for another thread's. Before
    Python 3.12 a new import there would break that wait: https://github.com/python/cpython/issues/91351
    """
    importlib.import_module("nbdist._rank.scripts.script_service")
    subscribers = importlib.import_module("nbdist._training.subscribers")
    for module in pkgutil.iter_modules(subscribers.__path__):
        importlib.import_module(f"{subscribers.__name__}.{module.name}")
