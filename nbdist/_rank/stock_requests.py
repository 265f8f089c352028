"""Answers ipyparallel's own Client: apply, on which push and pull rest, execute, and signals.

ipyparallel's handlers would not do. They rely on tracebacks, streams and SIGINT, which a rank has given to its cells.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from ipykernel.iostream import OutStream
from ipyparallel.serialize import serialize_object, unpack_apply_message

from nbdist._process import threads
from nbdist._process.frames import PACKAGE, walk
from nbdist._protocol import requests as rq
from nbdist._protocol.requests import stock_refusal
from nbdist._rank.uplink import Uplink

Message = dict[str, Any]
_Work = Callable[[Message], Awaitable[list[Any]]]

_REFUSED = {
    "shutdown_request": "end a pool with %dist_shutdown",
    "clear_request": "empty the ranks with %dist_restart",
}
_RUNNERS = (PACKAGE, f"{os.sep}IPython{os.sep}core{os.sep}")


class StockRequests:
    def __init__(self, kernel: Any, uplink: Uplink, outside_cells: Callable[[], AbstractContextManager[None]]) -> None:
        self.running: Message | None = None
        self._kernel = kernel
        self._uplink = uplink
        self._outside_cells = outside_cells
        self._task: asyncio.Task[Any] | None = None
        self._streams: dict[str, OutStream] = {}
        self._numbers = itertools.count(1)
        self._latest_cell = 0
        self._stopped_cell = 0
        self._wait_was_explained = False
        kernel.shell_handlers.update(apply_request=self._answer, execute_request=self._answer)
        kernel.control_handlers.update(dict.fromkeys(_REFUSED, self._refuse), signal_request=self._signal)

    def make_way_for(self, request: object) -> None:
        """Sees each of nbdist's own requests, so that the stop button also ends what a cell is queued behind."""
        match request:
            case rq.RunCell():
                self._latest_cell = request.cell
            case rq.Interrupt(cell) if cell > self._latest_cell:
                self._stopped_cell = cell
                self._interrupt()
            case rq.Observe() if self.running and not self._wait_was_explained:
                self._wait_was_explained = True
                self._uplink.notice("A request of an ipyparallel client is still running, and cells wait for it.")

    async def _answer(self, stream: Any, idents: Any, message: Message) -> None:
        kernel = self._kernel
        method = message["msg_type"].removesuffix("_request")
        work = self._apply if method == "apply" else self._execute
        metadata = kernel.init_metadata(message)
        with self._outside_cells(), self._printing_to_the_client(message):
            buffers, error = await self._run(message, work)
        content: dict[str, Any] = {"status": "ok", "execution_count": kernel.execution_count}
        if error is not None:
            content.update(_describe(error), status="error", engine_info=kernel.get_engine_info(method))
            kernel.session.send(kernel.iopub_socket, "error", content, message)
        metadata = kernel.finish_metadata(message, metadata, content)
        kernel.session.send(stream, f"{method}_reply", content, message, idents, buffers, metadata=metadata)
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "idle"}, message)

    async def _run(self, message: Message, work: _Work) -> tuple[list[Any], BaseException | None]:
        handler_of_cells = signal.signal(signal.SIGINT, self._on_sigint)
        self._task = asyncio.ensure_future(self._stoppable(message, work))
        self._wait_was_explained = False
        self.running = message
        try:
            return await self._task  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            return [], KeyboardInterrupt()
        finally:
            self.running = None
            self._task = None
            self._uplink.interrupt_is_due = False
            signal.signal(signal.SIGINT, handler_of_cells)

    async def _stoppable(self, message: Message, work: _Work) -> tuple[list[Any], BaseException | None]:
        """Do the work, and return its buffers or its error. SIGINT raises only while this frame is on the stack."""
        try:
            if self._stopped_cell > self._latest_cell:
                raise KeyboardInterrupt
            return await work(message), None
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return [], error

    async def _apply(self, message: Message) -> list[Any]:
        function, arguments, named = unpack_apply_message(message["buffers"], self._kernel.shell.user_ns, copy=False)
        # A large array is sent later, by another thread, so it is copied before the next request can change it.
        return [bytes(buffer) for buffer in serialize_object(function(*arguments, **named))]

    async def _execute(self, message: Message) -> list[Any]:
        shell = self._kernel.shell
        code = rq.Code(message["content"]["code"], "ipyparallel", autoreload=shell.notebook_autoreload)
        error = await shell.run_notebook_cell(next(self._numbers), code)
        if error is not None:
            raise error
        return []

    @contextlib.contextmanager
    def _printing_to_the_client(self, message: Message) -> Iterator[None]:
        """Send output to the client. The streams stay the same objects, as a logger made now may serve cells too."""
        with contextlib.ExitStack() as stack:
            for name in ("stdout", "stderr"):
                if name not in self._streams:
                    pub_thread = self._kernel.iopub_socket
                    self._streams[name] = OutStream(self._kernel.session, pub_thread, name, watchfd=False)
                self._streams[name].set_parent(message)
                stack.enter_context(_diverted(getattr(sys, f"__{name}__"), self._streams[name]))
            yield

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        codes = [each.f_code for each in walk(frame)]
        if StockRequests._stoppable.__code__ not in codes[1:]:
            if self._task is not None:  # the request awaits something
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif Uplink.exchange.__code__ in codes:
            self._uplink.interrupt_is_due = True
        else:
            raise KeyboardInterrupt

    def _interrupt(self) -> None:
        if self.running:
            threads.signal_main_thread(signal.SIGINT)

    def _signal(self, stream: Any, idents: Any, message: Message) -> None:
        """Interrupt the client's request on SIGINT, which `%%px` sends when it is stopped. It never reaches a cell."""
        if message["content"]["sig"] in (signal.SIGINT, "SIGINT"):
            self._interrupt()
            content = {"status": "ok"}
        else:
            content = stock_refusal("only SIGINT can be sent. Replace a rank with %dist_restart RANK")
        self._kernel.session.send(stream, "signal_reply", content, message, idents)

    def _refuse(self, stream: Any, idents: Any, message: Message) -> None:
        kind = message["msg_type"]
        self._kernel.session.send(
            stream, kind.replace("request", "reply"), stock_refusal(_REFUSED[kind]), message, idents
        )


@contextlib.contextmanager
def _diverted(stream: Any, target: OutStream) -> Iterator[None]:
    write = stream.write
    pid = os.getpid()

    def write_to_target(text: str) -> object:
        if vars(stream).get("write") is write_to_target and os.getpid() == pid:
            return target.write(text.encode(errors="replace").decode())
        return write(text)

    stream.write = write_to_target
    try:
        yield
    finally:
        del stream.write
        target.flush()


def _describe(error: BaseException) -> dict[str, Any]:
    """Describe the error without the frames that run the request."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if not any(part in frame.filename for part in _RUNNERS)]
    text = "".join(described.format()).encode(errors="replace").decode()
    value = str(described).encode(errors="replace").decode()
    return {"ename": type(error).__name__, "evalue": value, "traceback": text.splitlines()}
