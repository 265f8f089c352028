"""torch's functions that make and destroy process groups, and the patches that take their places."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from nbdist._torch import patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find
from nbdist._torch.process_groups import c10d

Arguments = dict[str, Any]
"""All arguments of a call by name, with the defaults filled in."""

Replacements = Mapping[Callable[..., Any], Callable[[Arguments], Any]]
"""Functions of torch, each with what takes its place."""

RendezvousHandler = Callable[..., Iterator[tuple[Any, int, int]]]
"""Takes a URL, and yields a store, the rank and the world size."""

# These are torch's own versions, taken before nbdist replaces them.
init_process_group: Callable[..., None] = dist.init_process_group
destroy_process_group: Callable[..., None] = dist.destroy_process_group
new_group: Callable[..., Any] = find("distributed.distributed_c10d._new_group_with_tag")
split_group: Callable[..., Any] = find("distributed.distributed_c10d.split_group")
create_group: Callable[..., tuple[Any, Any]] = find("distributed.distributed_c10d._new_process_group_helper")
"""The helper through which both new_group and DeviceMesh create a group. It returns the group and its store."""


def refuse_torchcomms() -> None:
    """Raise if torch would make new groups with TorchComms, whose operations nbdist can neither follow nor abort.

    torch ignores the setting unless the package is installed, and so does this.
    """
    is_enabled = getattr(c10d, "_use_torchcomms_enabled", None)
    if is_enabled is not None and is_enabled():
        raise NotImplementedError(
            "nbdist cannot guard or free groups that use TorchComms. Unset TORCH_DISTRIBUTED_USE_TORCHCOMMS, leave "
            "torch.distributed.config.use_torchcomms off, or start this job with torchrun"
        )


def create_group_as_patched(*arguments: Any, **named: Any) -> Any:
    """Create a group as torch's own code would, through whatever has replaced `create_group`."""
    handle, _ = c10d._new_process_group_helper(*arguments, **named)
    return handle


def replace_everywhere(replacements: Replacements) -> None:
    """Replace functions in every module of torch.distributed that has imported them by name."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("torch.distributed")]
    for original, replacement in replacements.items():
        function = _with_signature_of(original, replacement)
        for module in modules:
            if vars(module).get(original.__name__) is original:
                patches.replace(module, original.__name__, function)


def _with_signature_of(original: Callable[..., Any], replacement: Callable[[Arguments], Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def function(*arguments: Any, **named: Any) -> Any:
        bound = signature.bind(*arguments, **named)
        bound.apply_defaults()
        return replacement(dict(bound.arguments))

    return untraced(function)


def patch_rendezvous(handler: RendezvousHandler) -> dict[str, RendezvousHandler]:
    """Have the handler serve the URLs env:// and tcp://. Return torch's own handlers, by scheme."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    originals = dict(handlers)
    handlers.update(env=handler, tcp=handler)
    patches.on_rollback(lambda: handlers.update(originals))
    return originals


def forbid_splits() -> None:
    """Keep torch from making new groups by splitting a communicator, which blocks where nothing can free it."""
    patches.replace(c10d, "_get_split_source", lambda group: None)
