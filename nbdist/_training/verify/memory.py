"""Sees to it that a reference which is too large is refused, and never gets a rank killed."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterable, Iterator

import psutil
import torch

from nbdist._errors import OptionError
from nbdist._machine.limits import available_memory
from nbdist._protocol.memory_text import byte_size

_SHARE_OF_FREE_MEMORY = 0.8
_COPIES_OF_THE_GRADIENTS = 2
_SMALLER = "Verify a smaller model or batch: a mistake in parallel code shows in two layers as it does in eighty"


def usable_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(available_memory() * _SHARE_OF_FREE_MEMORY)
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((free + cached) * _SHARE_OF_FREE_MEMORY)


def require(needed: int, device: torch.device, what: str) -> None:
    usable = usable_bytes(device)
    if needed > usable:
        raise OptionError(
            f"{what} would not fit in memory: that takes {byte_size(needed)} on {device}, and {byte_size(usable)} can "
            f"be spared. {_SMALLER}"
        )


def require_room_for_copies(weights: Iterable[torch.Tensor], ranks_on_the_host: int) -> None:
    """A run keeps the gradients that were there, and whatever buffer of them it overwrites, beside its own."""
    size = sum(weight.nbytes for weight in weights)
    require(_COPIES_OF_THE_GRADIENTS * size * ranks_on_the_host, torch.device("cpu"), "copies of the ranks' gradients")


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """Refuse if the block needs more memory than is free.

    Linux grants any allocation, and kills a process once the pages run out. Under a limit the allocation itself fails.
    """
    usable = usable_bytes(torch.device("cpu"))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = getattr(psutil.Process().memory_info(), "data", None)  # only Linux has it
    try:
        if limit is not None and (soft == resource.RLIM_INFINITY or limit + usable < soft):
            resource.setrlimit(resource.RLIMIT_DATA, (limit + usable, hard))
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    else:
        return
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    raise OptionError(f"the step does not fit in the memory of rank 0 as one process. {_SMALLER}")


def is_out_of_memory(error: Exception) -> bool:
    is_of_the_cpu = isinstance(error, RuntimeError) and ("allocate memory" in str(error) or "bad_alloc" in str(error))
    return is_of_the_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))
