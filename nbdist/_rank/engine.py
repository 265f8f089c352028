"""A rank's process: ipyparallel's engine, with nbdist's requests added.

It overrides private parts of ipyparallel's engine and of ipykernel's kernel, which tests/unit/test_internals.py lists.
"""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import zmq
from ipykernel.control import ControlThread
from ipykernel.kernelbase import Kernel
from ipyparallel.engine import app
from ipyparallel.engine.kernel import IPythonParallelKernel
from jupyter_client.jsonutil import json_default
from tornado.ioloop import IOLoop
from traitlets import Type
from traitlets.config import Config
from zmq.eventloop.zmqstream import ZMQStream

from nbdist._process import log
from nbdist._process.stack_dumps import answer_requests
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.message import UnknownMessageError, unknown
from nbdist._protocol.requests import MESSAGE_TYPE, REPLY_TYPE, Refusal
from nbdist._rank.debugging import prompts
from nbdist._rank.environment_sync import EnvironmentSync
from nbdist._rank.ipython.shell import RankShell
from nbdist._rank.scripts.waiting_service import WaitingService
from nbdist._rank.stock_requests import StockRequests
from nbdist._rank.uplink import Uplink
from nbdist._transport import wire

if TYPE_CHECKING:
    from nbdist._rank.service import Service

_FOR_THE_FRONT_END = {"display_data", "update_display_data", "execute_result", "clear_output"}
_WIDGET_TRAFFIC = {"comm_open", "comm_msg", "comm_close"}
_UNUSED_PORT = 0
_SECONDS_TO_REGISTER = 3600.0  # the coordinator enforces the real deadline


def main(
    start: hosts.StartRank, keys: hosts.Keys, link: int, scratch: Path, dump_file: Path, is_for_script: bool
) -> None:
    """A rank that `is_for_script` leaves the import of torch to the script of `nbdist run`."""
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)  # type: ignore[misc] # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)  # type: ignore[misc] # noqa: SIM115
    dumps = os.open(dump_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o600)
    faulthandler.enable(dumps, all_threads=False)
    answer_requests(dumps)
    log.write_to(scratch, f"rank {start.plan.rank}")
    leave_out_debugpy()
    if not is_for_script:
        from nbdist._rank.service import Service
    _reseed()

    uplink = Uplink(start.plan.rank, link)
    environment = dict(os.environ)

    def on_start(kernel: RankKernel) -> Service | WaitingService:
        _restore_environment()
        atexit._clear()  # drop the supervisor's and the shell's handlers, so that only the user's run
        _divert_output(kernel, uplink)
        # transformers takes this section for a sign of a notebook, and its Trainer would draw a bar on every rank.
        kernel.shell.config.pop("IPKernelApp", None)
        kernel.shell.follower = EnvironmentSync(start.plan.environment, uplink.notice)
        prompts.install_prompts(uplink)
        service: Service | WaitingService
        if is_for_script:
            service = WaitingService(start, scratch, uplink, kernel, environment)
        else:
            service = Service(start, scratch, uplink, kernel)
        kernel.stock_requests = StockRequests(kernel, uplink, service.outside_cells)
        return service

    # The user's IPython profile is for their notebook: its start-up files may well load nbdist.
    inherited = os.environ.get("IPYTHONDIR")
    os.environ["IPYTHONDIR"] = str(scratch / f"ipython-{start.plan.rank}")

    def _restore_environment() -> None:
        del os.environ["IPYTHONDIR"]
        os.environ.update({"IPYTHONDIR": inherited} if inherited else {})

    RankKernel.on_start = staticmethod(on_start)
    RankKernel.on_ready = staticmethod(lambda: uplink.send(hosts.Registered(start.plan.rank)))
    app.Kernel = RankKernel
    engine = RankEngine(config=_config(), connection_info_env=_connection_info(start.services, keys))
    engine.ident, engine.id = start.identity, start.plan.rank
    engine.log.setLevel(logging.ERROR)  # traitlets filters only in the handler, after formatting each record
    engine.init_engine()
    engine.start()


class RankEngine(app.IPEngine):  # type: ignore[misc]
    # The supervisor owns the pipes, so that a crash cannot take the last output with it.
    out_stream_factory = display_hook_factory = None

    def init_connector(self) -> tuple[Any, Any]:
        connect, tunnel = super().init_connector()

        def connect_if_used(socket: Any, url: str, **options: Any) -> None:
            if not url.endswith(f":{_UNUSED_PORT}"):
                socket.hwm = 0
                connect(socket, url, **options)

        return connect_if_used, tunnel

    def init_signal(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def start_heartbeat(self, *arguments: Any) -> None:
        """In place of a heartbeat the Hub watches our connection, so each new connection must be registered."""
        socket = self.registrar
        if isinstance(socket, ZMQStream):  # ipyparallel 8 would start a second kernel on the Hub's reply
            socket.on_recv(lambda reply: None)
            socket = socket.socket
        request = {"uuid": self.ident, "id": self.id}
        self._reconnections = ZMQStream(socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED))
        self._reconnections.on_recv(lambda event: self.session.send(self.registrar, "registration_request", request))
        RankKernel.on_ready()


class RankKernel(IPythonParallelKernel):  # type: ignore[misc]
    shell_class = Type(RankShell)
    on_start: ClassVar[Any]
    on_ready: ClassVar[Any]
    stock_requests: StockRequests | None = None

    def start(self) -> Any:
        if self.control_thread is None:
            _add_control_thread(self)
        self.shell_handlers[MESSAGE_TYPE] = self._on_shell
        self.control_handlers[MESSAGE_TYPE] = self._on_control
        self._service: Service | WaitingService = self.on_start(self)
        return Kernel.start(self)  # IPythonKernel.start would add only debugpy

    async def _on_shell(self, stream: Any, idents: Any, message: Any) -> None:
        request = cast(rq.MainThreadRequest, self._unpack(message))
        send = partial(self._reply, stream, idents, message)
        if isinstance(request, rq.MainThreadRequest):
            await self._answer(request, message, send)
        else:
            send(_refusal(unknown(request)))

    async def _answer(self, request: rq.MainThreadRequest, message: Any, send: Callable[..., None]) -> None:
        try:
            reply, buffers = await self._service.answer(request, message["buffers"])
        except BaseException as error:
            send(_refusal(error))
            return
        if not isinstance(request, (rq.RunCell, rq.WidgetMessage)):
            send(reply, buffers)

    def _on_control(self, stream: Any, idents: Any, message: Any) -> None:
        send = partial(self._reply, stream, idents, message)
        send_from_any_thread = partial(IOLoop.current().add_callback, send)
        try:
            request = self._unpack(message)
            if isinstance(request, rq.Peek):
                self._service.peeker.peek(request, send_from_any_thread)
            elif isinstance(request, rq.UrgentRequest):
                send(self._service.answer_urgent(request))
            elif isinstance(request, rq.MainThreadRequest):  # the shell channel is not read while a cell is paused
                self._service.pauser.enqueue(request, partial(self._answer, request, message, send_from_any_thread))
            else:
                raise unknown(request)
        except Exception as error:
            send(_refusal(error))

    def _reply(self, stream: Any, idents: Any, message: Any, reply: object, buffers: Sequence[Any] = ()) -> None:
        self.session.send(stream, REPLY_TYPE, {"body": wire.pack(reply)}, message, idents, list(buffers))

    def _unpack(self, message: Any) -> rq.Request:
        request = cast(rq.Request, wire.unpack(message["content"]["body"]))
        if self.stock_requests:
            self.stock_requests.make_way_for(request)
        return request

    def _publish_status(self, *arguments: Any, **named: Any) -> None:
        """Only a stock client listens, and `StockRequests` tells it."""

    def _abort_queues(self, *arguments: Any) -> None:
        """`Client.abort()` calls this on the control thread, which must not take the requests that are queued."""

    def pre_handler_hook(self) -> None:
        """`Cells` handles SIGINT at all times."""

    def post_handler_hook(self) -> None:
        """As `pre_handler_hook`."""


def _add_control_thread(kernel: RankKernel) -> None:
    """ipyparallel 8 serves the control channel on the main thread, where a blocked rank could not answer."""
    stream, thread = kernel.control_stream, ControlThread(daemon=True)
    stream.io_loop.remove_handler(stream.socket)
    kernel.control_thread, kernel.control_stream = thread, ZMQStream(stream.socket, thread.io_loop)
    thread.start()


def _refusal(error: BaseException) -> Refusal:
    """Turn an error into the reply for the asker: its text if that was written for the user, or else its traceback."""
    expected = isinstance(error, UnknownMessageError) or type(error).__name__ in ("Refused", "Released")
    return Refusal(str(error) if expected else "".join(traceback.format_exception(error, limit=-3)).strip())


def _divert_output(kernel: RankKernel, uplink: Uplink) -> None:
    """Rich output takes the same way as printed text, which keeps the two in order."""
    send = kernel.session.send

    def divert(stream: Any, message: Any, content: Any = None, *arguments: Any, **named: Any) -> Any:
        whole = message if isinstance(message, dict) else {"msg_type": message, "content": content, **named}
        stock_request = kernel.stock_requests and kernel.stock_requests.running
        if stock_request and whole["msg_type"] == "execute_result" and stock_request["content"].get("silent"):
            return None
        if whole["msg_type"] not in (_WIDGET_TRAFFIC if stock_request else _FOR_THE_FRONT_END | _WIDGET_TRAFFIC):
            return send(stream, message, content, *arguments, **named)
        plain, metadata = _as_plain_json([whole["content"], whole.get("metadata") or {}])
        buffers = tuple(bytes(buffer) for buffer in named.get("buffers") or ())
        uplink.send(hosts.Published(uplink.rank, whole["msg_type"], plain, metadata, buffers))
        return None

    kernel.session.send = divert


def _as_plain_json(value: object) -> Any:
    """A lone surrogate, as in the name of a file that is not UTF-8, could be neither sent on nor saved."""
    return json.loads(json.dumps(value, default=json_default, ensure_ascii=False).encode(errors="replace"))


def _config() -> Config:
    config = Config()
    config.IPEngine.update(enable_nanny=False, timeout=_SECONDS_TO_REGISTER, log_level=logging.ERROR)
    config.InteractiveShell.update(cache_size=0, display_page=True)  # Out and _ would pin tensors
    config.HistoryManager.enabled = False
    config.IPCompleter.use_jedi = False  # jedi takes seconds on torch, which is too slow for a completion
    config.Session.digest_history_size = 4096
    return config


def _connection_info(services: hosts.Services, keys: hosts.Keys) -> str:
    unused = dict.fromkeys(("task", "hb_ping", "hb_pong"), _UNUSED_PORT)
    place = {"interface": f"tcp://{services.address}", "location": services.address, "broadcast": [_UNUSED_PORT]}
    secrets = {"key": keys.signing, "curve_serverkey": keys.curve_public, "signature_scheme": "hmac-sha256"}
    return json.dumps({**services.ports, **unused, **place, **secrets, "pack": "json", "unpack": "json"})


def leave_out_debugpy() -> None:
    """ipykernel imports debugpy if it can, which costs each rank more than all the rest of its start."""
    if "debugpy" not in sys.modules:
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("ipykernel.debugger")
        finally:
            del sys.modules["debugpy"]


def _reseed() -> None:
    """Forked ranks would all draw the same numbers. Python's own generator reseeds itself."""
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
