"""Pickled messages between nodes, over CurveZMQ with keys that are derived from their shared secret.

ZeroMQ does the handshakes on a thread of its own, and hands over no byte from a peer that has not proved its key.
"""

from __future__ import annotations

import hashlib
import logging
import math
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from nbdist._errors import OptionError
from nbdist._protocol.nodes import Gone

_FRAME_BYTES = 1 << 16
_SECONDS_FOR_A_HANDSHAKE = 5
_SECONDS_BETWEEN_PINGS = 0.5
_LONGEST_SECONDS = 2_000_000  # ZeroMQ takes milliseconds in 31 bits
_ROUNDS_OF_HASHING = 50_000
_PING = b""

_log = logging.getLogger(__name__)


class HandshakeFailed(Exception):
    """The server has other keys, or has just closed."""


class Keys:
    """The two key pairs of a job: the server's, and the one that all clients use."""

    def __init__(self, secret: bytes) -> None:
        if not zmq.has("curve"):
            raise OptionError("this pyzmq cannot encrypt, which nodes need. Install its wheel: pip install -U pyzmq")
        derived = hashlib.pbkdf2_hmac("sha512", secret, b"nbdist nodes", _ROUNDS_OF_HASHING)
        self.server_secret = z85.encode(derived[:32])
        self.client_secret = z85.encode(derived[32:])
        self.server_public = zmq.curve_public(self.server_secret)
        self.client_public = zmq.curve_public(self.client_secret)

    def callback(self, domain: str, key: bytes) -> bool:
        """Say whether to admit a client that has proved this key. pyzmq's authenticator prescribes the name."""
        return key == self.client_public


class _End:
    """One socket, with the thread that alone may use it. Any thread may send, and that never blocks."""

    _monitor: zmq.Socket[bytes]

    def __init__(self, kind: int, seconds_of_outage: float) -> None:
        self.seconds_between_pings = _SECONDS_BETWEEN_PINGS
        """How soon a server notices that a peer has gone."""
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._socket = self._context.socket(kind)
        self._socket.maxmsgsize = 2 * _FRAME_BYTES  # this also bounds what a stranger can make us store
        self._socket.handshake_ivl = 1000 * _SECONDS_FOR_A_HANDSHAKE
        # TCP's own probes are answered by the operating system, so a node that is busy or suspended is not given up.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = 1
        self._socket.tcp_keepalive_intvl = 1
        self._socket.tcp_maxrt = math.ceil(1000 * min(seconds_of_outage, _LONGEST_SECONDS))
        self._outbox = self._context.socket(zmq.PULL)
        self._outbox.bind("inproc://outbox")
        self._sender = self._context.socket(zmq.PUSH)
        self._sender.connect("inproc://outbox")
        self._lock = threading.Lock()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="nbdist-nodes", daemon=True)

    def close(self) -> None:
        """Close the connections. What has not been sent by then is lost."""
        self._post([_PING])
        with self._lock:
            self._is_closing = True
        if self._thread.is_alive():
            self._thread.join(_SECONDS_FOR_A_HANDSHAKE)
        if not self._thread.is_alive():
            self._release()

    def _release(self) -> None:
        self._context.destroy()

    def _post(self, frames: list[bytes]) -> None:
        with self._lock:
            if not self._is_closing:
                self._sender.send_multipart(frames)

    def _serve(self) -> None:
        poller = zmq.Poller()
        for socket in (self._socket, self._outbox, self._monitor):
            poller.register(socket, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(int(1000 * self.seconds_between_pings)))
            if self._outbox in ready:
                frames = self._outbox.recv_multipart()
                if frames == [_PING]:
                    return
                self._try_to_send(frames)
            try:
                if self._socket in ready:
                    self._on_frames(self._socket.recv_multipart())
                if self._monitor in ready:
                    self._on_event(recv_monitor_message(self._monitor))
                self._tick()
            except Exception:  # with this thread gone, the job would stall in silence
                _log.exception("nbdist could not handle a message between the nodes")

    def _try_to_send(self, frames: list[bytes]) -> bool:
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError:  # the peer has gone, which is reported in its place
            return False
        return True

    def _on_frames(self, frames: list[bytes]) -> None:
        raise NotImplementedError

    def _on_event(self, event: Any) -> None:
        raise NotImplementedError

    def _tick(self) -> None:
        """Called at least as often as pings are due."""


class Server(_End):
    def __init__(self, address: str, port: int, keys: Keys, seconds_of_outage: float) -> None:
        """Listen at once, with 0 on a free port, or raise OSError. Messages wait until `start`."""
        super().__init__(zmq.ROUTER, seconds_of_outage)
        self.has_met_other_keys = False
        """Whether a caller has spoken CurveZMQ without the secret."""
        self._peers: set[bytes] = set()
        self._last_ping = 0.0
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.configure_curve_callback("*", keys)
        self._authenticator.start()
        self._socket.curve_secretkey = keys.server_secret
        self._socket.curve_server = True
        self._socket.router_mandatory = True
        self._socket.backlog = 4096
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        try:
            self._socket.bind(f"tcp://{address}:{port or '*'}")
        except zmq.ZMQError as error:
            self._release()
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def start(self, deliver: Callable[[bytes, object], None]) -> None:
        """`deliver` gets each peer's messages on another thread, and at last a `Gone`."""
        self._deliver = deliver
        self._thread.start()

    def send(self, peer: bytes, message: object) -> None:
        self._post([peer, *_split(message)])

    def _release(self) -> None:
        self._socket.disable_monitor()
        self._authenticator.stop()
        super()._release()

    def _on_frames(self, frames: list[bytes]) -> None:
        peer, *parts = frames
        self._peers.add(peer)
        self._deliver(peer, pickle.loads(b"".join(parts)))

    def _on_event(self, event: Any) -> None:
        if event["value"] == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
            self.has_met_other_keys = True

    def _tick(self) -> None:
        """Find the peers that have gone. A ROUTER tells of that only by refusing to send."""
        if time.monotonic() < self._last_ping + self.seconds_between_pings:
            return
        self._last_ping = time.monotonic()
        for peer in list(self._peers):
            if not self._try_to_send([peer, _PING]):
                self._peers.remove(peer)
                self._deliver(peer, Gone())


class Client(_End):
    def __init__(self, address: str, port: int, keys: Keys, seconds_of_outage: float) -> None:
        """Return once both ends have proved their keys, or raise `HandshakeFailed`. Messages wait until `start`."""
        super().__init__(zmq.DEALER, seconds_of_outage)
        self._socket.curve_serverkey = keys.server_public
        self._socket.curve_publickey = keys.client_public
        self._socket.curve_secretkey = keys.client_secret
        # In effect never. With -1, ZeroMQ would drop the last messages of a server that has closed.
        self._socket.reconnect_ivl = 1000 * _LONGEST_SECONDS // 2
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = self._socket.get_monitor_socket(events)
        self._has_ended = False
        self._socket.connect(f"tcp://{address}:{port}")
        has_answer = self._monitor.poll(2000 * _SECONDS_FOR_A_HANDSHAKE)
        if not has_answer or recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._release()
            raise HandshakeFailed

    def start(self, deliver: Callable[[object], None]) -> None:
        """`deliver` gets the messages on another thread, and at last a `Gone`."""
        self._deliver = deliver
        self._thread.start()

    def send(self, message: object) -> None:
        self._post(_split(message))

    def _release(self) -> None:
        self._socket.disable_monitor()
        super()._release()

    def _on_frames(self, frames: list[bytes]) -> None:
        if frames != [_PING]:
            self._deliver(pickle.loads(b"".join(frames)))

    def _on_event(self, event: Any) -> None:
        while self._socket.poll(0):
            self._on_frames(self._socket.recv_multipart())
        if not self._has_ended:
            self._has_ended = True
            self._deliver(Gone())


def _split(message: object) -> list[bytes]:
    data = pickle.dumps(message, protocol=5)
    return [data[start : start + _FRAME_BYTES] for start in range(0, len(data), _FRAME_BYTES)]
