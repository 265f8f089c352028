"""ipyparallel's controller, cut down to what a pool uses: the Hub for registration, and two relays.

The stock IPController picks ports and binds them later, which can collide, and takes nine processes.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Mapping
from typing import Any

import zmq
from ipyparallel.controller.dictdb import NoDB
from ipyparallel.controller.hub import Hub
from jupyter_client.session import Session
from tornado.ioloop import IOLoop
from zmq.devices import monitored_queue
from zmq.eventloop.zmqstream import ZMQStream

from nbdist._protocol.hosts import LOOPBACK, Keys


class _Hub(Hub):  # type: ignore[misc]
    def register_engine(self, reg: Any, msg: Any) -> None:
        """Do not wait for a heartbeat: the supervisor knows better which engines live."""
        super().register_engine(reg, msg)
        self.finish_registration(msg["content"]["uuid"].encode())


def main(keys: Keys, listeners: Mapping[str, int]) -> None:
    """Serve on sockets that the supervisor has bound, and keeps bound should this process die."""
    context = zmq.Context()

    def listen(name: str) -> zmq.Socket[bytes]:
        socket = context.socket(zmq.ROUTER)
        socket.hwm = 0
        socket.identity = name.encode()
        if keys.curve_secret:
            socket.curve_secretkey = keys.curve_secret.encode()
            socket.curve_server = True
        socket.setsockopt(zmq.USE_FD, listeners[name])
        socket.bind(f"tcp://{LOOPBACK}:*")  # with USE_FD, the address is only a label
        return socket

    for channel in ("mux", "control"):
        ends = listen(f"client_{channel}"), listen(channel), context.socket(zmq.PUB)
        threading.Thread(target=monitored_queue, args=ends, daemon=True).start()

    async def serve() -> None:
        idle = {name: ZMQStream(context.socket(zmq.PAIR)) for name in ("monitor", "resubmit")}
        _Hub(
            loop=IOLoop.current(),
            session=Session(key=keys.signing.encode()),
            query=ZMQStream(listen("registration")),
            notifier=ZMQStream(context.socket(zmq.PUB)),
            db=NoDB(),
            heartmonitor_period=0,
            registration_timeout=60,
            log=logging.getLogger("nbdist.hub"),
            **idle,
        )
        await asyncio.Event().wait()

    asyncio.run(serve())
