"""Messages, and the socket that carries them."""

import dataclasses
import pickle
import queue
import random
import socket
import typing

import pytest

from nbdist._launch.links import Links
from nbdist._protocol import hosts, launcher, requests
from nbdist._protocol.listener import Output
from nbdist._protocol.message import UnknownMessageError
from nbdist._transport.message_socket import MessageSocket, encode


def test_a_message_compares_as_a_dataclass_does_and_hides_its_secrets():
    release = requests.Release(3)
    assert {release, pickle.loads(pickle.dumps(release)), dataclasses.replace(release, generation=4)} == {
        requests.Release(3),
        requests.Release(4),
    }
    assert release != requests.Freeze(3) and repr(release) == "Release(generation=3)"
    assert "secret" not in repr(hosts.Keys("secret", "secret", "secret"))


def test_the_coordinator_has_a_case_for_every_event_that_a_rank_can_send():
    assert set(hosts.RankEvent.__subclasses__()) == set(typing.get_args(launcher.RankNews | Output))


def test_the_launcher_replies_to_an_unknown_request_with_an_error(tmp_path):
    replies = queue.SimpleQueue()
    Links(replies.put, None, str(tmp_path)).obey(launcher.Request("id", hosts.Measure()))
    assert isinstance(replies.get(timeout=60).value, UnknownMessageError)


def test_messages_of_any_size_arrive_whole_and_in_order():
    chance, (sender, receiver) = random.Random(0), map(MessageSocket, socket.socketpair())
    sizes = [0, 1, 100, 65_500, 65_536, 65_537, 300_000, 5_000_000]
    messages = [[chance.randbytes(size) for size in chance.choices(sizes, k=chance.randrange(4))] for _ in range(40)]
    for first, *rest in filter(None, messages):
        sender.send([first, *map(memoryview, rest)])
    for message in filter(None, messages):
        assert list(map(bytes, receiver.receive())) == message
    sender.send_frames([encode("cut short")[0][:-1]])
    sender.flush()
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()
