"""The pure decisions about hosts: which network, which software fits, and when a host is given up."""

import ssl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist._coordinator.watch import Signs, assess
from nbdist._launch import routes, versions
from nbdist._launch.options import Options
from nbdist._protocol.hosts import Interface
from nbdist._transport.seal import MARK, Seal

NETWORKS = {"lo": "127.0.0", "eth0": "10.0.0", "ib0": "10.1.0", "docker0": "172.17.0"}


def station(number, **options):
    interfaces = [
        Interface(name, f"{net}.{number + 1}", net, 100_000 if name == "ib0" else 1000)
        for name, net in NETWORKS.items()
    ]
    return routes.Station(tuple(interfaces), **options)


def choose(stations, works):
    outcomes = {caller: {} for caller in range(len(stations))}
    for callee, called in enumerate(stations):
        for caller in routes.callers_of(callee, stations):
            for each in called.candidates:
                outcomes[caller][callee, each.address] = "" if works(caller, callee, each.name) else "no answer"
    return [interface and interface.name for interface in routes.choose(stations, outcomes)]


def test_the_fastest_network_that_works_is_chosen():
    stations = [station(0, has_ranks=False), station(1), station(2)]
    assert choose(stations, lambda _, callee, name: name == "eth0" or (name == "ib0" and callee)) == [
        "eth0",
        "ib0",
        "ib0",
    ]


@pytest.mark.parametrize("setting", ["eth", "=eth0", "^ib,docker", "^=ib0"])
def test_nccl_socket_ifname_guides_the_choice(setting):
    stations = [station(number, nccl_setting=setting) for number in range(2)]
    assert choose(stations, lambda *call: call[2] in ("eth0", "ib0")) == ["eth0", "eth0"]


def test_ranks_that_are_all_on_one_machine_use_its_loopback():
    assert choose([station(0, has_ranks=False), station(1)], lambda *call: call[2] == "eth0") == ["eth0", "lo"]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from(["eth0", "ib0"]))))
def test_an_interface_is_chosen_exactly_when_all_the_others_reach_one(blocked):
    def works(caller, callee, name):
        return name in ("eth0", "ib0") and (caller, callee, name) not in blocked

    for callee, name in enumerate(choose([station(number) for number in range(3)], works)):
        usable = [each for each in NETWORKS if all(works(caller, callee, each) for caller in {0, 1, 2} - {callee})]
        assert name in (usable or [None])


def test_a_large_pool_makes_few_calls_but_all_try_the_controller():
    stations = [station(number) for number in range(100)]
    assert [len(routes.callers_of(callee, stations)) for callee in (0, 1, 99)] == [99, 8, 8]


def test_the_host_that_differs_from_the_majority_is_named():
    usual = {"python": "3.11.7", "torch": "2.13.0+cu128"}
    found = {"a": {**usual, "torch": "2.12.1"}, "b": usual, "c": {"python": "3.11.2", "torch": "2.13.0+cu126"}}
    assert versions.find_misfit(found).summary == "a has torch 2.12.1, but b has 2.13.0+cu128"
    del found["a"]
    assert versions.find_misfit(found) is None
    builds, python = versions.remarks(found, "3.12.0")
    assert "2.13.0+cu126 on c" in builds and "the notebook 3.12.0" in python


@pytest.mark.parametrize(
    ("signs", "quiet", "loss"),
    [
        (Signs(silence=1.2, unanswered=1.1), False, None),
        (Signs(silence=2.0, unanswered=2.0), True, None),
        (Signs(silence=8.0, unanswered=7.1), True, None),  # the worst of a five-second outage
        (Signs(silence=13.0, unanswered=0.5), True, None),  # after one, until TCP tries again
        (Signs(silence=8.0, unanswered=8.1), True, ("down or cut off", True)),
        (Signs(silence=0.5, unanswered=8.1), True, ("down or cut off", True)),  # ssh has a network of its own
        (Signs(silence=61.0, unanswered=0.5), True, ("stopped or stuck", True)),
        (Signs(0.5, 0.5, "closed"), True, None),
        (Signs(4.0, 0.5, "closed"), True, ("dropped out", False)),
        (Signs(600.0, 600.0, "timed out"), True, ("cut off for 600 s", False)),
    ],
)
def test_when_a_host_is_given_up(signs, quiet, loss):
    quiet_for, found = assess("gpu2", signs, Options())
    assert bool(quiet_for) == quiet
    assert found is None if loss is None else loss[0] in found.summary and found.may_return == loss[1]


def test_a_sealed_link_carries_long_lines_ignores_banners_and_refuses_changes():
    kernel, host = Seal(server=False), Seal(server=True)
    while not (kernel.ready and host.ready):
        host.unwrap(kernel.greet())
        kernel.unwrap(host.greet())
    long = b"x" * 200_000 + b"\n"
    assert host.unwrap(b"Welcome to the cluster\n") == []
    assert host.unwrap(kernel.wrap(long + b"next\n")) == [long, b"next\n"]
    line, at = kernel.wrap(b"run this\n"), len(MARK) + 30
    with pytest.raises(ssl.SSLError):
        host.unwrap(line[:at] + (b"B" if line[at] == ord("A") else b"A") + line[at + 1 :])
