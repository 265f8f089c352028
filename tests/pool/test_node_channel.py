"""Who gets through the channel between nodes, on loopback."""

import contextlib
import copy
import queue
import socket

import pytest
import zmq

from nbdist._launch.nodes.channel import Client, HandshakeFailed, Keys, Server
from nbdist._protocol.nodes import Gone
from support import PATIENCE

KEYS = Keys(b"the right secret")


@pytest.fixture
def server():
    with contextlib.closing(Server("127.0.0.1", 0, KEYS, 10)) as server:
        server.received = queue.SimpleQueue()
        server.start(lambda peer, message: server.received.put(message))
        yield server


def test_a_large_message_arrives_whole_and_the_end_is_noticed(server):
    with contextlib.closing(Client("127.0.0.1", server.port, KEYS, 10)) as client:
        client.start(lambda message: None)
        client.send(bytes(range(256)) * 4000)
        assert server.received.get(timeout=PATIENCE) == bytes(range(256)) * 4000
    assert server.received.get(timeout=PATIENCE) == Gone()


def test_a_client_needs_both_the_servers_key_and_its_own(server):
    half_right = copy.copy(KEYS)
    half_right.client_public, half_right.client_secret = zmq.curve_keypair()
    for keys in (Keys(b"a wrong secret"), half_right):
        with pytest.raises(HandshakeFailed):
            Client("127.0.0.1", server.port, keys, 10)
    assert server.received.empty()


def test_a_connection_that_proves_nothing_is_closed(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        assert len(connection.makefile("rb").read()) <= 64  # only ZeroMQ's greeting
