"""ipyparallel's controller, cut down to what a pool uses: the Hub, and the relays for requests and output.

The stock IPController picks ports and binds them later, which can collide, and takes nine processes.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping
from functools import partial

import zmq
from jupyter_client.session import Session
from zmq.devices import monitored_queue
from zmq.eventloop.zmqstream import ZMQStream

from nbdist._host.hub import RankHub, refuse_task
from nbdist._protocol.hosts import LOOPBACK, Keys
from nbdist._transport import stock_key


def main(keys: Keys, listeners: Mapping[str, int]) -> None:
    """Serve on sockets that the supervisor has bound, and keeps bound should this process die."""
    context = zmq.Context()

    def listen(kind: int, *ports: str) -> zmq.Socket[bytes]:
        """A port keeps the Curve key that the socket had when it was bound, so list the stock client's port last."""
        socket = context.socket(kind)
        socket.hwm = 0
        socket.identity = ports[0].encode()
        for port in ports:
            secret = stock_key.secret_key(keys) if port.startswith("stock") else keys.curve_secret.encode()
            if secret and not zmq.has("curve"):  # only the stock client is then shut out, and it is told why
                continue
            if secret:
                socket.curve_secretkey = secret
                socket.curve_server = True
            socket.setsockopt(zmq.USE_FD, listeners[port])
            socket.bind(f"tcp://{LOOPBACK}:*")  # with USE_FD, the address is only a label
        return socket

    for channel in ("mux", "control"):
        clients = listen(zmq.ROUTER, f"client_{channel}", f"stock_{channel}")
        engines = listen(zmq.ROUTER, channel)
        threading.Thread(target=monitored_queue, args=(clients, engines, context.socket(zmq.PUB)), daemon=True).start()

    async def serve() -> None:
        session = Session(key=keys.signing.encode())
        queries = listen(zmq.ROUTER, "registration", "stock_registration")
        RankHub(session, queries, listen(zmq.XPUB, "stock_notification"))
        output = ZMQStream(listen(zmq.SUB, "iopub"))
        output.socket.subscribe(b"")
        output.on_recv(listen(zmq.PUB, "stock_iopub").send_multipart)
        ZMQStream(listen(zmq.ROUTER, "stock_task")).on_recv_stream(partial(refuse_task, session))
        await asyncio.Event().wait()

    asyncio.run(serve())
