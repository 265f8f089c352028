"""Writes one rank's part of a save."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import pickle
import random
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
import xxhash

from nbdist._diagnosis.saves import RankSummary
from nbdist._torch.tensors import is_dtensor
from nbdist._training.errors import Refused, brief
from nbdist._training.saves import folder, pickling, slots, storing
from nbdist._training.saves.folder import Save
from nbdist._training.saves.index import checkpoint_module
from nbdist._training.saves.slots import Slot
from nbdist._training.values.tensors import bytes_of, is_finite, local_part

_BYTES_WORTH_A_CLAIM = 1 << 18


@dataclasses.dataclass(frozen=True)
class Context:
    """What a part records about the run, beside the variables."""

    moment: Mapping[str, int]
    peers: Mapping[int, tuple[int, ...]]
    """The ranks on which each weight should be equal, by its address."""
    parents: Sequence[str]
    is_trained: bool
    caveats: Sequence[str]


class Part:
    """A rank's variables as pickles, with their tensors apart."""

    def __init__(self, chosen: Sequence[Slot]) -> None:
        self._slots = {slot.name: slot for slot in chosen}
        self._random_state = _random_state()
        self._pickles: dict[str, bytes] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._variable_of: dict[str, str] = {}
        for slot in chosen:
            try:
                self._pickles[slot.name], tensors = pickling.dump(slot.name, slot.read(), self._tensors)
            except Exception as error:
                raise Refused(f"`{slot.name}` cannot be pickled ({brief(error)})") from None
            self._tensors.update(tensors)
            self._variable_of.update(dict.fromkeys(tensors, slot.name))

    def write(self, save: Save, context: Context) -> RankSummary:
        path = save.part(dist.get_rank())
        try:
            path.mkdir(parents=True)
            buffers = set().union(*(slot.buffer_names() for slot in self._slots.values()))
            entries = {key: self._describe_tensor(key, key in buffers) for key in self._tensors}
            ours = self._write_tensors(save, entries)
            values = pickle.dumps((self._pickles, self._random_state), 4)
            folder.write_atomically(path / folder.VALUES, values)
            replicas = self._replicas(entries, context.peers)
            summary = RankSummary(dist.get_rank(), context.moment, replicas, self._not_finite(ours))
            manifest = {
                "version": folder.VERSION,
                "rank": dist.get_rank(),
                "world_size": dist.get_world_size(),
                "time": time.time(),
                "variables": {name: slot.describe() for name, slot in self._slots.items()},
                "tensors": entries,
                "values_checksum": checksum_of_bytes(values),
                "parents": context.parents,
                "is_trained": context.is_trained,
                "summary": dataclasses.asdict(summary),
                "caveats": context.caveats,
            }
            folder.write_atomically(path / folder.MANIFEST, json.dumps(manifest).encode())
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return summary

    def _write_tensors(self, save: Save, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Write the tensors that no other rank has claimed, and return their entries.

        A rank claims a batch only when it is ready to write it, so the ranks share the work without waiting.
        """
        ours = {}
        with checkpoint_module() as checkpoint, _with_crcs():
            files = storing.TensorFiles(checkpoint, save.part(dist.get_rank()))
            for keys in storing.batches_of({key: entry["bytes"] for key, entry in entries.items()}):
                claimed = _claim(save, {key: entries[key] for key in keys})
                if claimed:
                    files.write({entry["stored"]: self._tensors[key] for key, entry in claimed.items()})
                    ours.update(claimed)
            files.finish()
        return ours

    def _describe_tensor(self, key: str, is_buffer: bool) -> dict[str, Any]:
        tensor: Any = self._tensors[key]
        entry = {
            "variable": self._variable_of[key],
            "on_gpu": not tensor.is_cpu,
            "bytes": tensor.nbytes,
            "buffer": is_buffer,
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
            "parameter": isinstance(tensor, torch.nn.Parameter),
        }
        if is_dtensor(tensor):  # the stages of a pipeline may use the same keys on different meshes
            first = int(tensor.device_mesh.mesh.min())
            shards = [getattr(placement, "dim", None) for placement in tensor.placements]
            return entry | {"stored": f"{key}@mesh{first}" if first else key, "shards": shards}
        checksum = checksum_of_tensor(tensor)
        return entry | {"stored": f"{key}@{checksum}", "checksum": checksum}

    def _replicas(
        self, entries: Mapping[str, Any], peers: Mapping[int, tuple[int, ...]]
    ) -> list[tuple[str, Sequence[int], str]]:
        checksums: dict[tuple[str, tuple[int, ...]], list[str]] = {}
        for key, entry in entries.items():
            if "checksum" not in entry:
                continue
            if ranks := peers.get(self._tensors[key].data_ptr()):
                checksums.setdefault((entry["variable"], ranks), []).append(entry["checksum"])
        return [(name, ranks, checksum_of_bytes("".join(each).encode())) for (name, ranks), each in checksums.items()]

    def _not_finite(self, entries: Mapping[str, Any]) -> list[tuple[str, str]]:
        """List the tensors with NaN or inf. Numbers in their keys become `*`, so that a growing list counts once."""
        models = {name for name, slot in self._slots.items() if slot.kind in (slots.MODULE, slots.OPTIMIZER)}
        found = set()
        for key, entry in entries.items():
            variable = entry["variable"]
            is_trained = (variable in models and not entry["buffer"]) or entry["requires_grad"]
            counts = is_trained or variable in models or not models  # beside a model, other tensors may be metrics
            if counts and _is_spoiled(self._tensors[key], is_trained):
                found.add((variable, variable + re.sub(r"\d+", "*", key.removeprefix(variable))))
        return sorted(found)


def checksum_of_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_tensor(tensor: torch.Tensor) -> str:
    """Hash a tensor, in a way that is part of the stored format. It is quick, since every rank hashes every replica."""
    checksum = xxhash.xxh3_128(f"{tensor.dtype} {tensor.shape}".encode())
    for chunk in bytes_of(local_part(tensor).flatten()):
        checksum.update(chunk)
    return checksum.hexdigest()


def _is_spoiled(tensor: torch.Tensor, is_trained: bool) -> bool:
    """Whether it has NaN or inf. In one that is not trained, a scalar is taken for a metric, and -inf for a mask."""
    local = local_part(tensor)
    if not (local.is_floating_point() or local.is_complex()) or not local.numel():
        return False
    if not is_trained and local.dim() == 0:
        return False
    if local.is_complex():
        local = torch.view_as_real(local)
    elif local.element_size() == 1:  # torch has no reductions for float8
        local = local.to(torch.bfloat16)
    if is_trained:
        return not is_finite(local)
    _, greatest = torch.aminmax(local)
    return math.isnan(greatest) or float(greatest) == math.inf


@contextlib.contextmanager
def _with_crcs() -> Iterator[None]:
    """A restore checks the CRCs, which the user may have turned off for their own files."""
    were_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(were_on)


def _claim(save: Save, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that this rank must write. Large replicas are claimed one by one, and small ones together."""
    claimed = {}
    small = {}
    for key, entry in entries.items():
        if "checksum" in entry and entry["bytes"] < _BYTES_WORTH_A_CLAIM:
            small[key] = entry
        elif "checksum" not in entry or _are_ours(save, [entry]):
            claimed[key] = entry
    if _are_ours(save, list(small.values())):
        claimed.update(small)
    return claimed


def _are_ours(save: Save, entries: Sequence[Any]) -> bool:
    """Whether this rank is the first with exactly these tensors, or they are too small for that to matter."""
    if sum(entry["bytes"] for entry in entries) < _BYTES_WORTH_A_CLAIM:
        return True
    return save.claim(checksum_of_bytes(json.dumps([entry["stored"] for entry in entries]).encode()))


def _random_state() -> dict[str, Any]:
    name, keys, *rest = numpy.random.get_state()
    state: dict[str, Any] = {
        "random": random.getstate(),
        "numpy": (name, numpy.asarray(keys).tolist(), *rest),
        "torch": bytes(torch.get_rng_state().numpy()),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = bytes(torch.cuda.get_rng_state().numpy())
    return state
