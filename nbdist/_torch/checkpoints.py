"""The hooks on torch.save, dcp.save and dcp.load."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._process import after_import, log
from nbdist._process.events import Span
from nbdist._torch import patches
from nbdist._torch.compiler import call_untraced, run_eagerly

_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_PLANNERS = "torch.distributed.checkpoint.default_planner"

Path = tuple[str | int, ...]
"""The keys and indices that lead to a value in nested dicts and lists."""


class DcpSave(NamedTuple):
    state: Mapping[str, Any]
    ranks: tuple[int, ...]
    """Of the values that these ranks have under one key, dcp has written only one."""
    path: str


class DcpLoad(NamedTuple):
    state: Mapping[str, Any]
    """What the caller has asked for, nested as it was given."""
    asked_for: frozenset[str]
    stored: Mapping[str, Path]
    """The checkpoint's keys."""
    tensors: frozenset[str]
    """Those of them that are tensors."""
    identity: str


def follow_saves(event: Span[[object, object, Any], bool]) -> None:
    with patches.feature("torch.save"):
        original = torch.save

        @functools.wraps(original)
        def save(*arguments: Any, **named: Any) -> None:
            given = {**dict(zip(("obj", "f", "pickle_module"), arguments, strict=False)), **named}
            ending = call_untraced(event.begin, given.get("obj"), given.get("f"), given.get("pickle_module"))
            outcome = None
            try:
                original(*arguments, **named)
                outcome = True
            finally:
                call_untraced(ending.end, outcome)

        patches.replace(torch, "save", run_eagerly(save))
        patches.replace(torch.serialization, "save", save)


def follow_dcp(on_save: Callable[[DcpSave], None], on_load: Callable[[DcpLoad], None]) -> None:
    """dcp takes about a second to import, so it is hooked only once someone has imported it."""
    after_import.register(_SAVER, functools.partial(_follow_dcp_saves, on_save))
    after_import.register(_PLANNERS, functools.partial(_follow_dcp_loads, on_load))


def _follow_dcp_saves(callback: Callable[[DcpSave], None]) -> None:
    with patches.feature("dcp.save"):
        module: Any = sys.modules[_SAVER]
        original = module._save_state_dict
        signature = inspect.signature(original)

        @functools.wraps(original)
        def save(*arguments: Any, **named: Any) -> Any:
            metadata = original(*arguments, **named)
            with log.swallowing("describe a call of dcp.save"):
                saved = _describe_save(signature.bind(*arguments, **named).arguments)
                if saved is not None:
                    callback(saved)
            return metadata

        patches.replace(module, "_save_state_dict", save)


def _describe_save(arguments: Mapping[str, Any]) -> DcpSave | None:
    """Return None unless dcp has merged the ranks' keys as they are. Another planner may rename them."""
    planner = arguments.get("planner")
    if planner is not None and type(planner) is not sys.modules[_PLANNERS].DefaultSavePlanner:
        return None
    if arguments.get("no_dist") or not arguments.get("use_collectives", True):
        return None
    ranks = dist.get_process_group_ranks(arguments.get("process_group") or dist.group.WORLD)
    path = getattr(arguments["storage_writer"], "checkpoint_id", "")
    return DcpSave(arguments["state_dict"], tuple(ranks), str(path))


def _follow_dcp_loads(callback: Callable[[DcpLoad], None]) -> None:
    with patches.feature("dcp.load"):
        planners = sys.modules[_PLANNERS].DefaultLoadPlanner
        original = planners.set_up_planner

        @functools.wraps(original)
        def set_up_planner(planner: Any, *arguments: Any, **named: Any) -> None:
            original(planner, *arguments, **named)
            if type(planner) is planners and planner.metadata is not None:
                with log.swallowing("describe a call of dcp.load"):
                    callback(_describe_load(planner))

        patches.replace(planners, "set_up_planner", set_up_planner)


def _describe_load(planner: Any) -> DcpLoad:
    metadata = planner.metadata
    entries = metadata.state_dict_metadata
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    return DcpLoad(
        state=planner.original_state_dict,
        asked_for=frozenset(planner.state_dict),
        stored={key: tuple(paths.get(key, (key,))) for key in entries},
        tensors=frozenset(key for key, entry in entries.items() if hasattr(entry, "chunks")),
        identity=str(getattr(metadata.storage_meta, "save_id", "")),
    )


def is_in_dcp(frame: FrameType) -> bool:
    """Whether this is a frame of a function such as `set_model_state_dict`, or of the decorator around it."""
    module = frame.f_globals.get("__name__", "")
    return module in ("torch.distributed.checkpoint.state_dict", "torch.utils._contextlib")
