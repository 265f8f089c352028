"""Connects ipyparallel's own Client to a pool's controller."""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING

from nbdist._client.connection import Connection
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol.hosts import LOOPBACK, Keys, Services
from nbdist._protocol.state import State

if TYPE_CHECKING:
    import ipyparallel

_SECONDS_TO_CONNECT = 30.0


def for_connection(connection: Connection) -> ipyparallel.Client:
    if host := connection.place.host:
        raise OptionError(
            f"an ipyparallel client must run on {host}, since this pool's controller admits clients only there. "
            f"Start the pool with --keep NAME, and call nbdist.attach(NAME).ipyparallel_client() on {host}"
        )
    engines: clients.Engines = connection.ask(clients.GetEngines())
    alive = sum(rank.state not in (State.DEAD, State.STOPPED) for rank in connection.ask(clients.GetStacks()))
    client = connect(engines.services, engines.keys, alive)
    close = weakref.WeakMethod(client.close)

    def close_with_the_session() -> None:
        if method := close():
            method(linger=0)

    connection.on_end.append(close_with_the_session)  # or the client would redial for ever
    return client


def connect(services: Services, keys: Keys, engines: int) -> ipyparallel.Client:
    """Return once the client knows that many engines. They register again after the controller restarts."""
    import ipyparallel
    import zmq

    from nbdist._transport import stock_key

    if not zmq.has("curve"):
        raise OptionError(
            "an ipyparallel client needs a libzmq that was built with Curve: install pyzmq from its wheel"
        )
    channels = ("registration", "mux", "control", "iopub", "notification", "task")
    connection_info = {
        **{channel: services.ports[f"stock_{channel}"] for channel in channels},
        "broadcast": services.ports["stock_task"],
        "interface": f"tcp://{LOOPBACK}",
        "ssh": "",
        "task_scheme": "none",
        "pack": "json",
        "unpack": "json",
        "key": keys.signing,
        "signature_scheme": "hmac-sha256",
        "curve_serverkey": stock_key.public_key(keys).decode(),
    }
    client = ipyparallel.Client(connection_info, timeout=_SECONDS_TO_CONNECT)
    try:
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        while len(client) < engines:  # wait_for_engines would raise on hearing of a dead rank
            if time.monotonic() > deadline:
                raise OptionError("some ranks have not registered with the controller: try again when they are idle")
            time.sleep(0.01)
    except BaseException:
        client.close(linger=0)
        raise
    return client
