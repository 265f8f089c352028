"""A save's index for torch.distributed.checkpoint: joins it from the ranks' own, and checks the files against it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from nbdist._training.saves import folder, slots
from nbdist._training.saves.folder import Damaged, Manifests, Save

_BYTES_READ_AT_ONCE = 1 << 22


@contextlib.contextmanager
def checkpoint_module() -> Iterator[Any]:
    """Yield torch.distributed.checkpoint, which takes a second to import, and unwrap the errors that it raises."""
    checkpoint = importlib.import_module("torch.distributed.checkpoint")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield checkpoint
    except checkpoint.CheckpointException as wrapped:
        error = next(iter(wrapped.failures.values()))[0]
        raise (_fault_of_the_disk(error) or error) from None
    except RuntimeError as error:  # torch.save fails again as it closes its archive
        raise (_fault_of_the_disk(error) or error) from None


def _fault_of_the_disk(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def paths_of_tensors(manifests: Manifests) -> dict[str, tuple[str, ...]]:
    """Say where torch's own tools find each stored tensor in a nested dict. Joined by dots, that is its key.

    The first rank with a tensor gets the plain path, such as ("model", "0.weight"). If a later rank has other values
    for it, those go under "rank-N".
    """
    paths: dict[str, tuple[str, ...]] = {}
    taken: set[str] = set()
    for rank, manifest in manifests.items():
        for key, entry in manifest["tensors"].items():
            if entry["stored"] not in paths:
                path = _path(key, entry["variable"], manifest["variables"][entry["variable"]]["kind"])
                paths[entry["stored"]] = (f"rank-{rank}", *path) if key in taken else path
                taken.add(key)
    return paths


def _path(key: str, variable: str, kind: str) -> tuple[str, ...]:
    if not key.startswith(f"{variable}."):
        return (key,)
    within = key.removeprefix(f"{variable}.")
    return (variable, *within.split(".", 2)) if kind == slots.OPTIMIZER else (variable, within)


def join(save: Save, manifests: Manifests) -> bytes:
    """Make one index from those of the ranks' parts."""
    paths = paths_of_tensors(manifests)
    tensors: dict[str, Any] = {}
    chunks: dict[str, dict[Any, Any]] = {}
    places = {}
    for rank in manifests:
        index = pickle.loads((save.part(rank) / folder.METADATA).read_bytes())
        for stored, tensor in index.state_dict_metadata.items():
            key = ".".join(paths[stored])
            tensors.setdefault(key, tensor)
            chunks.setdefault(key, {}).update({(chunk.offsets, chunk.sizes): chunk for chunk in tensor.chunks})
        for item, place in index.storage_data.items():
            renamed = dataclasses.replace(item, fqn=".".join(paths[item.fqn]), index=None)
            places[renamed] = dataclasses.replace(place, relative_path=f"{save.part(rank).name}/{place.relative_path}")
    for key, tensor in tensors.items():
        tensor.chunks = list(chunks[key].values())
    index.state_dict_metadata = tensors
    index.storage_data = places
    index.planner_data = {".".join(path): path for path in paths.values()}
    index.storage_meta = None  # it names the path, and a save may be moved
    return pickle.dumps(index)


class Index:
    """The index of a whole save."""

    def __init__(self, save: Save, manifests: Manifests) -> None:
        self._save = save
        with checkpoint_module() as checkpoint:
            self._metadata = checkpoint.FileSystemReader(save.path).read_metadata()
        is_version_1 = manifests[min(manifests)]["version"] == 1
        self._paths = {} if is_version_1 else paths_of_tensors(manifests)

    def key_of(self, entry: dict[str, Any]) -> str:
        """Return the key in the index of a tensor that a manifest lists."""
        stored: str = entry["stored"]
        if stored in self._paths:
            return ".".join(self._paths[stored])
        # Version 1 dropped the checksum from the first rank's keys, and kept the other ranks' keys as they were.
        return stored if stored in self._metadata.state_dict_metadata else stored.rpartition("@")[0]

    def layout_of(self, entry: dict[str, Any]) -> tuple[Any, Any]:
        """Return a tensor's whole shape, and its dtype."""
        tensor = self._metadata.state_dict_metadata[self.key_of(entry)]
        return tensor.size, tensor.properties.dtype

    def verify(self, keys: set[str], share: int, shares: int) -> None:
        """Read one share of these tensors' bytes, and raise if any has changed since it was written."""
        items = [(item.fqn, place) for item, place in self._metadata.storage_data.items() if item.fqn in keys]
        for key, place in items[share::shares]:
            path = self._save.path / place.relative_path
            if not path.is_file() or path.stat().st_size < place.offset + place.length:
                raise Damaged(f"{path} is missing or cut short, as after a copy that did not finish")
            with open(path, "rb") as file:
                file.seek(place.offset)
                data = file.read(place.length)
            if not _is_intact(data):
                raise Damaged(f"{path} is damaged: the bytes of `{key}` are not those that were saved")


def _is_intact(data: bytes) -> bool:
    """torch stores each tensor as a zip archive. That has a CRC for each member, which torch itself never checks."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            for member in members:
                if member.CRC:  # torch.serialization.set_crc32_options(False) leaves it 0
                    with archive.open(member) as stream:
                        while stream.read(_BYTES_READ_AT_ONCE):
                            pass
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError):
        return False
    return bool(members)
