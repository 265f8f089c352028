"""A launcher on a cluster's node, which this machine dials at its gateway, with the secret of a shared home folder."""

from __future__ import annotations

import contextlib
import socket

from nbdist._client.places import Place, PoolGone, PoolHasEnded, require_our_version
from nbdist._errors import OptionError
from nbdist._launch import registry
from nbdist._launch.nodes import channel, secret, tunnel


class GatewayPlace(Place):
    def __init__(self, entry: registry.KeptPool) -> None:
        super().__init__(entry.address)
        self.host = entry.hostname
        self._entry = entry
        self._keys = channel.Keys(secret.read_home_secret())

    def dial(self) -> socket.socket:
        entry = self._entry
        for address in self._addresses():
            with contextlib.suppress(channel.HandshakeFailed):
                return tunnel.connect(address, entry.port, self._keys)
        current = None
        with contextlib.suppress(OptionError):
            current = registry.read(entry.name)
        if current != entry or registry.find_ending_by_slurm(entry):
            raise PoolGone
        self.obstacle = f"port {entry.port} of {entry.hostname} does not answer, or has another secret"
        raise OSError(self.obstacle)

    def _addresses(self) -> tuple[str, ...]:
        try:
            return (socket.gethostbyname(self._entry.hostname),)
        except (OSError, ValueError):  # as for a pod
            return self._entry.addresses


def find(entry: registry.KeptPool) -> GatewayPlace | None:
    """Reach a pool on another machine. Return None if it has just been shut down."""
    require_our_version(entry)
    place = GatewayPlace(entry)
    try:
        place.check()
    except PoolGone:
        if why_ended := registry.find_ending_by_slurm(entry):
            raise PoolHasEnded(entry, why_ended) from None
        return None
    except OSError as error:
        raise OptionError(
            f"{entry.name} was started on {entry.hostname}, but {error}. If a firewall is between, attach from there. "
            f"If it has ended, remove {entry.path}"
        ) from None
    return place
