"""Writes one rank's part of a save."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import pickle
import random
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist

from nbdist._guard.leaves import checksum_of
from nbdist._guard.models.tensors import fingerprint_state, is_dtensor
from nbdist._rank.saving import folder
from nbdist._rank.saving.folder import Save
from nbdist._rank.saving.slots import Slot, tensors_by_key
from nbdist._rank.transfer import Refused
from nbdist._transport.tensors import is_plain

_BYTES_WORTH_A_CLAIM = 1 << 18


class RankSave:
    """A rank's values as pickles, with their tensors apart."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._slots = slots
        self._owners: dict[str, str] = {}
        self._pickles = {slot.name: self._pickle(slot) for slot in slots}

    def write(self, save: Save) -> None:
        """The manifest comes last: with it, the part counts as written."""
        path = save.part(dist.get_rank())
        try:
            with as_plain_errors() as checkpoint:
                path.mkdir(parents=True)
                buffers = set().union(*(slot.buffer_names() for slot in self._slots))
                entries = {key: self._describe(key, key in buffers) for key in self.tensors}
                ours = {entry["stored"]: self.tensors[key] for key, entry in entries.items() if _is_ours(save, entry)}
                checkpoint.save(ours, checkpoint_id=path, planner=_planner(checkpoint), no_dist=True)
                folder.write_atomically(path / folder.VALUES, pickle.dumps((self._pickles, _random_state()), 4))
                folder.write_atomically(path / folder.MANIFEST, json.dumps(self._manifest(entries)).encode())
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise

    def _pickle(self, slot: Slot) -> bytes:
        state, file, tensors, owners = slot.read(), io.BytesIO(), self.tensors, self._owners
        keys = {id(tensor): key for key, tensor in reversed(list(tensors_by_key(slot.name, state)))}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                if not (is_dtensor(value) or is_plain(value)):
                    return None
                key = keys.setdefault(id(value), f"{slot.name}.<{len(keys)}>")
                while tensors.setdefault(key, value) is not value:  # as for the keys 1 and "1"
                    key = keys[id(value)] = f"{key}'"
                owners[key] = slot.name
                return key

        try:
            Pickler(file, 4).dump(state)
        except Exception as error:
            raise Refused(f"`{slot.name}` cannot be pickled ({type(error).__name__}: {error})") from None
        return file.getvalue()

    def _describe(self, key: str, is_buffer: bool) -> dict[str, Any]:
        tensor: Any = self.tensors[key]
        entry = {"variable": self._owners[key], "on_gpu": not tensor.is_cpu, "bytes": tensor.nbytes}
        entry |= {"buffer": is_buffer, "requires_grad": tensor.requires_grad and tensor.is_leaf}
        entry |= {"parameter": isinstance(tensor, torch.nn.Parameter)}
        if is_dtensor(tensor):  # the stages of a pipeline may use the same keys on different meshes
            first = int(tensor.device_mesh.mesh.min())
            shards = [getattr(placement, "dim", None) for placement in tensor.placements]
            return entry | {"stored": f"{key}@mesh{first}" if first else key, "shards": shards}
        checksum = checksum_of(tensor)[:32]
        return entry | {"stored": f"{key}@{checksum}", "checksum": checksum}

    def _manifest(self, tensors: dict[str, Any]) -> dict[str, Any]:
        variables = {
            slot.name: {
                "kind": slot.kind,
                "algorithm": slot.algorithm,
                "checksum": fingerprint_state(without_tensors(self._pickles[slot.name])),
                "shapes": [list(parameter.shape) for parameter in slot.parameters()],
            }
            for slot in self._slots
        }
        about = {"version": folder.VERSION, "rank": dist.get_rank(), "world_size": dist.get_world_size()}
        return about | {"time": time.time(), "variables": variables, "tensors": tensors}


def without_tensors(pickled: bytes) -> Any:
    return unpickle(pickled, str)


def unpickle(pickled: bytes, tensor_for: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str) -> Any:
            return tensor_for(key)

    return Unpickler(io.BytesIO(pickled)).load()


@contextlib.contextmanager
def as_plain_errors() -> Iterator[Any]:
    """Yield torch.distributed.checkpoint, which takes a second to import, and unwrap its CheckpointException."""
    checkpoint = importlib.import_module("torch.distributed.checkpoint")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield checkpoint
    except checkpoint.CheckpointException as wrapped:
        error = cause = next(iter(wrapped.failures.values()))[0]
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise (cause or error) from None


def _planner(checkpoint: Any) -> Any:
    """Make a planner for one rank's part. On older torch, the default one insists on every shard of a DTensor."""
    planner = checkpoint.DefaultSavePlanner()
    planner.create_global_plan = checkpoint.default_planner.create_default_global_save_plan
    return planner


def _is_ours(save: Save, entry: dict[str, Any]) -> bool:
    """A large tensor that several ranks hold is written once."""
    return "checksum" not in entry or entry["bytes"] < _BYTES_WORTH_A_CLAIM or save.claim(checksum_of(entry["stored"]))


def _random_state() -> dict[str, Any]:
    name, keys, *rest = numpy.random.get_state()
    state = {"random": random.getstate(), "numpy": (name, numpy.asarray(keys).tolist(), *rest)}
    state["torch"] = bytes(torch.get_rng_state().numpy())  # type: ignore[assignment]
    return state | ({"cuda": bytes(torch.cuda.get_rng_state().numpy())} if torch.cuda.is_initialized() else {})
