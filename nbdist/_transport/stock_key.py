"""The Curve key of the controller's ports for ipyparallel's own Client.

Signatures alone would not do, since anyone on the machine could subscribe to the output on those ports.
"""

from __future__ import annotations

import hmac

import zmq
from zmq.utils import z85

from nbdist._protocol.hosts import Keys


def secret_key(keys: Keys) -> bytes:
    return z85.encode(hmac.digest(keys.signing.encode(), b"ipyparallel client", "sha256"))


def public_key(keys: Keys) -> bytes:
    """Return the key that a client needs to connect. It is as secret as the signing key that it is made from."""
    return zmq.curve_public(secret_key(keys))
