"""ipyparallel's Hub, which tells its clients which engines there are. An engine's id is its rank."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import zmq
from ipyparallel.controller.dictdb import NoDB
from ipyparallel.controller.hub import Hub
from jupyter_client.session import Session
from tornado.ioloop import IOLoop
from zmq.eventloop.zmqstream import ZMQStream
from zmq.utils.monitor import parse_monitor_message

from nbdist._protocol.requests import stock_refusal

_NO_SCHEDULER = "a pool has no scheduler for load-balanced and broadcast views: use a direct view, as in client[:]"


class RankHub(Hub):  # type: ignore[misc]
    """An engine lives as long as its connection does. A heartbeat would drop one that is stopped in a debugger."""

    def __init__(self, session: Session, query: zmq.Socket[bytes], notifier: zmq.Socket[bytes]) -> None:
        notifier.xpub_verbose = True
        super().__init__(
            loop=IOLoop.current(),
            session=session,
            query=ZMQStream(query),
            notifier=ZMQStream(notifier),
            db=NoDB(),
            heartmonitor_period=0,
            registration_timeout=60,
            log=logging.getLogger("nbdist.hub"),
            **{name: ZMQStream(query.context.socket(zmq.PAIR)) for name in ("monitor", "resubmit")},
        )
        self._identities: dict[int, bytes] = {}
        """The identity of each rank's latest engine, even if that engine has died."""
        self._senders: dict[int, bytes] = {}
        """The routing id of each connection, by its descriptor. An engine's routing id is its identity."""
        self._disconnections = ZMQStream(query.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        self._disconnections.on_recv(self._on_disconnection)
        self.query.on_recv(self._on_query, copy=False)
        self.notifier.on_recv(self._announce_engines)

    def register_engine(self, reg: Any, msg: Any) -> None:
        rank = msg["content"]["id"]
        identity = msg["content"]["uuid"].encode()
        if identity in self.by_ident:  # the engine has only reconnected
            return
        if rank in self.engines:  # a host that has vanished closes no connection
            self.unregister_engine(None, {"content": {"id": rank}})
        super().register_engine(reg, msg)
        self.finish_registration(identity)
        self._identities[rank] = identity
        if identity not in self._senders.values():  # the engine died while its request was queued
            self.unregister_engine(None, {"content": {"id": rank}})

    def shutdown_request(self, client_id: Any, msg: Any) -> None:
        refusal = stock_refusal("end a pool with %dist_shutdown")
        self.session.send(self.query, "shutdown_reply", refusal, msg, client_id)

    def _on_query(self, frames: list[zmq.Frame]) -> None:
        self._disconnections.flush(zmq.POLLIN)  # the descriptor may have been another connection's
        self._senders[frames[-1].get(zmq.SRCFD)] = frames[0].bytes
        self.dispatch_query([frame.bytes for frame in frames])

    def _on_disconnection(self, event: list[bytes]) -> None:
        identity = self._senders.pop(int(parse_monitor_message(event)["value"]), None)
        if identity in self.by_ident:
            self.unregister_engine(None, {"content": {"id": self.by_ident[identity]}})

    def _announce_engines(self, subscription: list[bytes]) -> None:
        """A client misses what is announced while it connects, or reconnects to a new controller."""
        if not subscription[0].startswith(b"\1"):  # a client has unsubscribed
            return
        for rank, identity in self._identities.items():
            kind = "registration_notification" if rank in self.engines else "unregistration_notification"
            self.session.send(self.notifier, kind, {"id": rank, "uuid": identity.decode()})


def refuse_task(session: Session, stream: ZMQStream, frames: list[bytes]) -> None:
    """Stands in for ipyparallel's schedulers, without which such a request would wait for good."""
    with contextlib.suppress(ValueError, TypeError, IndexError):  # not signed with our key
        client, rest = session.feed_identities(frames)
        request = session.deserialize(rest)
        header = request["header"]
        metadata = request["metadata"]
        expected = [header["msg_id"]]
        if metadata.get("is_broadcast") and not metadata.get("is_coalescing"):
            expected = [f"{header['msg_id']}_{identity}" for identity, _ in metadata["targets"]]
        for message_id in expected:
            session.send(
                stream, "apply_reply", stock_refusal(_NO_SCHEDULER), {**header, "msg_id": message_id}, client[0]
            )
