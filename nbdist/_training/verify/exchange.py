"""Lets the first rank lead: it works, and the others send it the tensors that it asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from nbdist._errors import OptionError
from nbdist._protocol.requests import Refusal
from nbdist._torch import process_groups
from nbdist._training.values.fingerprint import checksum_of

_Result = TypeVar("_Result")

LEADER = 0
_DONE = -1
_TAG = 0x6E6264  # apart from any message that an earlier cell has left under way


class Offer(NamedTuple):
    """A tensor that a rank keeps ready."""

    rank: int
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str


class Refused(Exception):
    """The verification cannot be done. Every rank raises this at the same point, so nothing needs healing."""


class Exchange:
    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        devices = process_groups.devices_of(dist.group.WORLD)
        self._device = torch.device("cpu") if any(each.type == "cpu" for each in devices) else device
        self._offered: list[torch.Tensor] = []

    def offer(self, tensor: torch.Tensor) -> Offer:
        self._offered.append(tensor)
        return Offer(self.rank, len(self._offered) - 1, tuple(tensor.shape), tensor.dtype, checksum_of(tensor))

    def from_everyone(self, work: Callable[[], _Result]) -> list[_Result]:
        """Return each rank's result. An OptionError on any rank refuses the verification on all."""
        results: list[Any] = [None] * self.world_size
        dist.all_gather_object(results, _or_refusal(work))
        return [_unless_refused(result) for result in results]

    def on_everyone(self, work: Callable[[], _Result]) -> _Result:
        """As `from_everyone`, but each rank gets only its own result, which need not be picklable."""
        own: list[_Result] = []
        self.from_everyone(lambda: own.append(work()))
        return own[0]

    def led(self, work: Callable[[], _Result]) -> _Result:
        """Run the work on the leader, which may `fetch` meanwhile. Every rank gets the result."""
        result: list[Any] = [None]
        if self.rank == LEADER:
            result[0] = _or_refusal(work)
            for rank in range(1, self.world_size):
                self._ask(rank, _DONE)
        else:
            self._serve()
        dist.broadcast_object_list(result, src=LEADER)
        value: _Result = _unless_refused(result[0])
        return value

    def fetch(self, offer: Offer) -> torch.Tensor:
        """Return a rank's tensor, which the caller must not change."""
        if offer.rank == self.rank:
            return self._offered[offer.number]
        tensor = torch.empty(offer.shape, dtype=offer.dtype, device=self._device)
        if tensor.numel():
            self._ask(offer.rank, offer.number)
            dist.recv(_as_bytes(tensor), offer.rank, tag=_TAG)
        return tensor

    def _ask(self, rank: int, number: int) -> None:
        dist.send(torch.tensor([number], device=self._device), rank, tag=_TAG)

    def _serve(self) -> None:
        asked = torch.empty(1, dtype=torch.int64, device=self._device)
        while True:
            dist.recv(asked, LEADER, tag=_TAG)
            number = int(asked)
            if number == _DONE:
                return
            dist.send(_as_bytes(self._offered[number].to(self._device).contiguous()), LEADER, tag=_TAG)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _or_refusal(work: Callable[[], object]) -> object:
    try:
        return work()
    except OptionError as error:
        return Refusal(str(error))


def _unless_refused(result: Any) -> Any:
    if isinstance(result, Refusal):
        raise Refused(result.message)
    return result
