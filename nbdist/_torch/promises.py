"""What the user loses with each feature of `patches.py` that cannot be installed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from nbdist._torch import patches

_OF_A_FEATURE = {
    "guard": "Hangs and mismatched operations are neither explained nor ended for you",
    "hold before a step": "After a fault on NCCL, an optimizer may step on gradients that were never reduced",
    "CUDA graphs": "A hang inside a CUDA graph is not explained, and a graph may not be safe to replay after a fault",
    "safe points": "A stop may land inside an optimizer's step, and pauses, periodic saves and --watch miss the steps",
    "unfinished gradients": "The gradients of a step that a fault cut short may be added to the next step's",
    "rendezvous": "init_process_group and new_group do not join the pool, so their groups are not watched or healed",
    "stores of groups": "A group's store may lose its keys when the groups are rebuilt",
    "RPC": "A hang in init_rpc or rpc.shutdown is not explained or ended",
    "waits for a store": "A wait for a key in a store is not explained, and the stop button may not end it",
    "definitions for spawned children": "Spawned children, such as DataLoader workers, cannot use what cells define",
    "rendezvous of child processes": "A child process that tries to join the pool's group may wait for good",
    "multiprocessing's temporary folder": "A rank that is killed may leave a temporary folder behind",
    "the compiler's variables": "Environment variables that a cell sets for torch.compile may have no effect",
}
_BY_PREFIX = {
    "the check": "Some warnings of silent bugs may be missing",
    "advice on": "Some reports may lack their advice",
}
_MODEL_KINDS = ("DDP", "FSDP", "FSDP2", "GradScaler", "Pipeline", "DeepSpeed", "Lightning", "accelerate")
_OF_A_MODEL_KIND = "After a fault, the state of {} may not be reset or checked"
_OF_ANY_OTHER = "What nbdist promises about {} may not hold"


def lost_with(feature: str) -> str:
    """Return the promise that depends on the feature, as a sentence without its full stop."""
    if feature in _OF_A_FEATURE:
        return _OF_A_FEATURE[feature]
    for prefix, promise in _BY_PREFIX.items():
        if feature.startswith(prefix):
            return promise
    return (_OF_A_MODEL_KIND if feature in _MODEL_KINDS else _OF_ANY_OTHER).format(feature)


def describe_losses(failed: Mapping[str, str]) -> list[str]:
    """Return a notice for each feature that has failed, given with its reason."""
    return [
        f'{lost_with(feature)}, because the patch "{feature}" could not be installed ({reason}). '
        "Upgrade nbdist, or go back to an older version of torch."
        for feature, reason in failed.items()
    ]


def tell_of_lost(notice: Callable[[str], None]) -> None:
    for text in describe_losses(patches.failed()):
        notice(text)
