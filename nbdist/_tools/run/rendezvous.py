"""Reads where the nodes meet from torchrun's options, with the meanings of torch/distributed/run.py."""

from __future__ import annotations

import re
from argparse import Namespace

from nbdist._errors import OptionError
from nbdist._launch.nodes.rendezvous import Rendezvous
from nbdist._launch.options import MAX_RANKS
from nbdist._protocol.hosts import LOOPBACK

_STATIC_PORT = "29500"
_C10D_PORT = "29400"
_TRUE = ("1", "true", "t", "yes", "y")
_FALSE = ("0", "false", "f", "no", "n")


def count_nodes(text: str | None) -> int | None:
    """Read --nnodes."""
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", text)
    if not match or int(match[1]) > MAX_RANKS:
        raise OptionError(f"--nnodes takes a number of nodes from 1 to {MAX_RANKS}, not {text!r}")
    if match[2] and int(match[2]) != int(match[1]):
        raise OptionError(f"--nnodes {text} is an elastic range, but a job has a fixed size here. Give one number")
    return int(match[1])


def read_rendezvous(given: Namespace) -> Rendezvous | None:
    """None for a job of one node, which needs none."""
    size = count_nodes(given.nnodes) or 1
    is_static = given.rdzv_backend == "static" and not given.standalone
    if is_static and not 0 <= given.node_rank < size:
        raise OptionError(f"--node-rank {given.node_rank} does not fit --nnodes {size}. Count the nodes from 0")
    if size == 1:
        return None
    if given.standalone:
        raise OptionError(f"--standalone is for one node, but --nnodes is {size}. Leave it out")
    settings = _read_settings(given.rdzv_conf)
    job = given.rdzv_id or "none"
    if is_static:
        seconds = _seconds(settings, "timeout")
        if given.rdzv_endpoint:
            host, port = _split_endpoint(given.rdzv_endpoint, "")
            return Rendezvous(host, port, job, size, given.node_rank, seconds, port_option="port in --rdzv-endpoint")
        host = check_host(given.master_addr or LOOPBACK, "--master-addr")
        port = check_port(given.master_port or _STATIC_PORT, "--master-port")
        return Rendezvous(host, port, job, size, given.node_rank, seconds)
    if given.rdzv_backend != "c10d" or settings.get("store_type", "tcp").lower() != "tcp":
        raise OptionError("the nodes meet over TCP here. Give --rdzv-backend c10d and --rdzv-endpoint HOST:PORT")
    host, port = _split_endpoint(given.rdzv_endpoint or "localhost", _C10D_PORT)
    seconds = _seconds(settings, "join_timeout")
    return Rendezvous(host, port, job, size, None, seconds, _is_host(settings), "port in --rdzv-endpoint")


def check_host(text: str, source: str) -> str:
    if ":" in text:
        raise OptionError(f"{source} is {text!r}, but nbdist connects nodes over IPv4. Give a name or such an address")
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", text, re.ASCII):
        raise OptionError(f"{source} takes a host's name or address, not {text!r}")
    return text


def check_port(text: str, source: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise OptionError(f"{source} needs a port from 1 to 65535, the same on every node, not {text!r}")
    return int(text)


def _split_endpoint(endpoint: str, default_port: str) -> tuple[str, int]:
    host = endpoint.strip()
    port = default_port
    if ":" in host and not host.endswith("]"):
        host, _, port = host.rpartition(":")
    return check_host(host, "--rdzv-endpoint"), check_port(port, "--rdzv-endpoint")


def _read_settings(text: str | None) -> dict[str, str]:
    settings = {}
    for entry in filter(str.strip, (text or "").split(",")):
        name, _, value = entry.partition("=")
        if not (name.strip() and value.strip()):
            raise OptionError(f"--rdzv-conf takes settings such as join_timeout=900, not {entry!r}")
        settings[name.strip()] = value.strip()
    return settings


def _seconds(settings: dict[str, str], name: str) -> float:
    text = settings.get(name)
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise OptionError(f"{name} in --rdzv-conf takes a whole number of seconds, not {text!r}")
    return Rendezvous.seconds if text is None else float(text)


def _is_host(settings: dict[str, str]) -> bool | None:
    text = settings.get("is_host")
    if text is not None and text.lower() not in (*_TRUE, *_FALSE):
        raise OptionError(f"is_host in --rdzv-conf takes true or false, not {text!r}")
    return None if text is None else text.lower() in _TRUE
