"""Connects ipyparallel's own Client to a pool's controller."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist._errors import OptionError
from nbdist._protocol.hosts import LOOPBACK, Keys, Services

if TYPE_CHECKING:
    import ipyparallel

_SECONDS_TO_CONNECT = 30.0


def connect(services: Services, keys: Keys, engines: int) -> ipyparallel.Client:
    """Returns once the client knows so many engines, which register anew after a restart of the controller."""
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
        client.wait_for_engines(engines, timeout=_SECONDS_TO_CONNECT, interactive=False)
    except BaseException:
        client.close(linger=0)
        raise
    return client
