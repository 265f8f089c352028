"""A folder of saves. This is a stored format: docs/recovery.md describes it, and it must stay readable."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbdist._rank.transfer import Refused

VERSION = 1
MANIFEST = "manifest.json"
VALUES = "values.pickle"
METADATA = ".metadata"
"""torch.distributed.checkpoint's index. A save has one only when it is whole."""

_SAVE = re.compile(r"save-\d{8}T\d{6}\.\d{6}-\d{6,}")


class Save:
    def __init__(self, path: Path) -> None:
        self.path = path

    def part(self, rank: int) -> Path:
        return self.path / f"rank-{rank}"

    @property
    def number(self) -> int:
        """Periodic saves count from 1."""
        return int(self.path.name.rpartition("-")[2])

    @property
    def is_whole(self) -> bool:
        return (self.path / METADATA).exists()

    def manifests(self) -> dict[int, Any]:
        found = [json.loads(file.read_bytes()) for file in self.path.glob(f"rank-*/{MANIFEST}")]
        if newer := [each["version"] for each in found if each["version"] > VERSION]:
            raise Refused(f"{self.path} has format version {newer[0]}: upgrade nbdist to read it")
        return {each["rank"]: each for each in sorted(found, key=lambda each: each["rank"])}

    def claim(self, checksum: str) -> bool:
        """Whether this rank is the first with such a tensor, and so the one to write it."""
        try:
            (self.path / "claims" / checksum).mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    def complete(self, writers: Sequence[int]) -> bool:
        """If all have written their parts, join their indexes into one."""
        if not all((self.part(rank) / MANIFEST).exists() for rank in writers):
            return False
        plain = {t["stored"]: key for key, t in self.manifests()[writers[0]]["tensors"].items() if "checksum" in t}
        whole = self._index(writers[0])
        tensors, places = dict[str, Any](), {}
        for rank in writers:
            index = self._index(rank)
            for key, tensor in index.state_dict_metadata.items():
                chunks = tensors.setdefault(plain.get(key, key), tensor).chunks
                chunks += [chunk for chunk in tensor.chunks if chunk not in chunks]
            for item, place in index.storage_data.items():
                moved = dataclasses.replace(place, relative_path=f"{self.part(rank).name}/{place.relative_path}")
                places[dataclasses.replace(item, fqn=plain.get(item.fqn, item.fqn), index=None)] = moved
        whole.state_dict_metadata, whole.storage_data, whole.planner_data = tensors, places, {k: (k,) for k in tensors}
        whole.storage_meta = None  # it names the path, and a save may be moved
        write_atomically(self.path / METADATA, pickle.dumps(whole))
        shutil.rmtree(self.path / "claims", ignore_errors=True)
        return True

    def remove(self) -> None:
        """Rename the save first, so that it is never seen half removed. Another rank may be doing the same."""
        with contextlib.suppress(OSError):
            shutil.rmtree(self.path.rename(self.path.with_name(f"{self.path.name}.removed")))

    def _index(self, rank: int) -> Any:
        return pickle.loads((self.part(rank) / METADATA).read_bytes())


def saves_in(folder: Path) -> list[Save]:
    """List the saves, the oldest first. Whatever else the folder holds is not ours."""
    return [Save(path) for path in sorted(folder.glob("save-*")) if _SAVE.fullmatch(path.name)]


def new_save(folder: Path, stamp: str, number: int) -> Save:
    return Save(folder / f"save-{stamp}-{number:06}")


def remove_earlier(latest: Save, stamp: str, spare: int) -> None:
    """Remove earlier saves but the `spare` newest whole ones. Ranks that run ahead may have begun later ones."""
    others = [save for save in saves_in(latest.path.parent) if save.path != latest.path]
    earlier = [save for save in others if stamp not in save.path.name or save.path < latest.path]
    spared = [save for save in earlier if save.is_whole][-spare:] if spare else []
    for save in (save for save in earlier if save not in spared):
        save.remove()


def write_atomically(file: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        with open(draft := Path(scratch, file.name), "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
