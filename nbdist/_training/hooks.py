"""Connects each event of `events.py` to its hook in torch."""

from __future__ import annotations

import functools

from nbdist._torch import autograd, checkpoints, ddp, fsdp_hooks, modules
from nbdist._training import events
from nbdist._training.loaders import Loaders
from nbdist._training.steps import Steps


def install(steps: Steps, loaders: Loaders) -> None:
    """Install the hooks. `pausing/turns.py` has that of `loop_turn`, and `_guard/tap.py` those of operations."""
    loaders.install()
    steps.install()
    autograd.follow_backward(events.backward)
    ddp.follow_construction(events.ddp_built.emit)
    ddp.follow_forward(events.forward.emit)
    modules.follow_loading(events.loading_weights)
    checkpoints.follow_saves(events.saving)
    checkpoints.follow_dcp(events.dcp_saved.emit, events.dcp_loading.emit)
    events.module_call.hook = functools.partial(modules.following_calls, events.module_call)

    # FSDP takes about a second to import, so it is hooked only once the user has imported it.
    fsdp = fsdp_hooks.ForwardHooks(events.forward.emit)
    at_risk = "Warnings about FSDP models may be missing"
    events.cell_begins.subscribe(fsdp.install_for_imported, at_risk)
    events.backward.subscribe(lambda roots: fsdp.install_for_imported(), at_risk)
