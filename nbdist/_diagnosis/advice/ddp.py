"""Advice on DDP's complaints about parameters."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbdist._diagnosis.advice import control_flow
from nbdist._diagnosis.advice.evidence import clues_of, quote
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.clues import MissingGradients
from nbdist._protocol.ranks import name_ranks

DIFFERENT_MODELS = (
    "The ranks wrapped different models in DDP. Build the same layers with the same sizes on every rank. "
    "If a size comes from the data, take it from the whole data set, not from the local shard."
)
_MAX_GROUPS = 3
_WOULD_HIDE = "find_unused_parameters=True would only hide this, and they would never learn."
_NON_REENTRANT = "Pass use_reentrant=False to checkpoint()."
_UNKNOWN_CAUSE = (
    "If they should learn, look for what parts them from the loss: an output that it leaves out, or detach(), no_grad "
    "or a new tensor on the way. Pass find_unused_parameters=True only if the step skips them on purpose."
)


def errors(failed: Sequence[RankView]) -> list[str]:
    def raised(pattern: str) -> list[RankView]:
        return [view for view in failed if view.failure and re.search(pattern, view.failure.message)]

    advice = unfinished(raised("Expected to have finished reduction"))
    if twice := raised("Expected to mark a variable ready only once"):
        advice.append(_ready_twice(twice[0]))
    if different := raised("appears not to match (sizes|strides)|DDP expects same model"):
        name = clues_of(different[0]).parameter
        advice.append(f"`{name}` differs between the ranks. {DIFFERENT_MODELS}" if name else DIFFERENT_MODELS)
    return advice


def unfinished(views: Sequence[RankView]) -> list[str]:
    """Advise on a half-done DDP reduction. Return nothing if none of these ranks has one."""
    views = [view for view in views if view.snapshot and view.snapshot.half_reduced]
    if not views:
        return []
    groups: dict[MissingGradients, list[int]] = {}
    for view in views:
        for missing in clues_of(view).missing_gradients:
            groups.setdefault(missing, []).append(view.rank)
    if not any(missing.cause for missing in groups) and (caught := control_flow.caught_error(views, [])):
        return caught
    if not groups:
        return ["A backward pass gave some parameters no gradient, so DDP is still waiting for them.", _UNKNOWN_CAUSE]
    lines = (line for missing, ranks in list(groups.items())[:_MAX_GROUPS] for line in _no_gradient(missing, ranks))
    return list(dict.fromkeys(lines))


def _no_gradient(missing: MissingGradients, ranks: Sequence[int]) -> list[str]:
    more = missing.count - len(missing.names)
    names = ", ".join(f"`{name}`" for name in missing.names) + (f" and {more} more" if more else "")
    fact = f"On {name_ranks(ranks)}, DDP got no gradient for {names}."
    lines = ", ".join(map(quote, missing.lines))
    match missing.cause:
        case "frozen":
            return [
                f"{fact} They were frozen after the model was wrapped.",
                "Freeze them first, or wrap the model again.",
            ]
        case "checkpoint":
            return [
                f"{fact} They ran under a reentrant checkpoint, which cuts the graph if no input requires a gradient.",
                f"{_NON_REENTRANT} {_WOULD_HIDE}",
            ]
        case "operation":
            fix = (
                "Use the operation of torch.distributed.nn.functional, which carries gradients."
                if missing.operation != "send"
                else "Send the gradient back and pass it to backward(), or use torch.distributed.pipelining."
            )
            return [
                f"{fact} Their result went into {lines}, and {missing.operation} cuts the graph: "
                "no gradient flows back through it.",
                f"{fix} {_WOULD_HIDE}",
            ]
    return [f"{fact} The graph may be cut at {lines}." if lines else fact, _UNKNOWN_CAUSE]


def _ready_twice(view: RankView) -> str:
    clues = clues_of(view)
    frames = view.failure.frames if view.failure else ()
    parameter = f"`{clues.parameter}`" if clues.parameter else "a parameter"
    fact = f"DDP was told twice in one step that the gradient of {parameter} is ready."
    if clues.has_reentrant_checkpoint or any(f.function == "backward" and "checkpoint" in f.file for f in frames):
        return f"{fact} Reentrant checkpointing runs a backward pass of its own for each call. {_NON_REENTRANT}"
    return (
        f"{fact} Possible causes are two backward passes for one forward pass, where one on the sum of the losses "
        "would do, and a use of the parameter outside the model's forward()."
    )
