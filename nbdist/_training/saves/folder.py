"""A folder of saves. This is a stored format: docs/reference.md describes it, and it must stay readable."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from nbdist._protocol.saves import RENAMED, SAVE_NAME, Folder, Saved
from nbdist._training.errors import Refused, brief
from nbdist._training.saves.slots import OPTIMIZER

VERSION = 2
MANIFEST = "manifest.json"
VALUES = "values.pickle"
RECORD = "save.json"
METADATA = ".metadata"
"""torch.distributed.checkpoint's index. It is written last, so a save has one only when it is whole."""

Manifests = Mapping[int, Any]


class Damaged(Refused):
    pass


class Save:
    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / name
        self.name = name

    def part(self, rank: int) -> Path:
        return self.path / f"rank-{rank}"

    @property
    def is_unfinished(self) -> bool:
        """Whether the ranks have yet to make it whole. A part that has lost its own index was copied badly instead."""
        if METADATA in _names_in(self.path):
            return False
        parts = [_names_in(part) for part in self.path.glob("rank-*")]
        return not any(MANIFEST in names and METADATA not in names for names in parts)

    @property
    def holds_other_files(self) -> bool:
        """Whether the user has put something of their own into it, such as an exported model."""
        ours = (METADATA, RECORD, "claims", "rank-", "tmp", ".nfs")
        return not all(name.startswith(ours) for name in _names_in(self.path))

    def manifests(self, ranks: Collection[int] | None = None) -> Manifests:
        """Read the manifests of these ranks, or of all that have a part."""
        if ranks is None:
            ranks = [int(part.name.removeprefix("rank-")) for part in self.path.glob("rank-*")]
        found = {rank: self._read_json(self.part(rank) / MANIFEST) for rank in sorted(ranks)}
        return {rank: _migrated(manifest, self.name) for rank, manifest in found.items()}

    def describe(self, folder: Folder) -> Saved:
        """Describe a whole save. One of version 1 has no record, so that is worked out from its manifests."""
        with self.checking():
            names = _names_in(self.path)
            if METADATA not in names:
                raise Damaged(f"{self.path} lacks its file {METADATA}, as after a copy that left out hidden files")
            if RECORD in names:
                record = self._read_json(self.path / RECORD)
            else:
                manifests = self.manifests()
                if any(manifest["version"] > 1 for manifest in manifests.values()):
                    raise Damaged(f"{self.path} lacks its file {RECORD}, as after a copy that did not finish")
                record = self.make_record(manifests, sequence=0, ancestors=())
            return Saved(
                folder=folder,
                name=self.name,
                sequence=record["sequence"],
                variables={name: tuple(ranks) for name, ranks in record["variables"].items()},
                world_size=record["world_size"],
                size=record["size"],
                age=max(0.0, time.time() - record["time"]),
                has_optimizer=record["has_optimizer"],
                is_trained=record["is_trained"],
                ancestors=frozenset(record["ancestors"]),
                not_finite=frozenset(map(tuple, record["not_finite"])),
                caveats=tuple(record["caveats"]),
            )

    def make_record(self, manifests: Manifests, sequence: int, ancestors: Collection[str]) -> dict[str, Any]:
        """Sum up the ranks' manifests, so that listing a folder reads only one small file of each save."""
        variables: dict[str, list[int]] = {}
        not_finite: set[tuple[str, str]] = set()
        caveats: dict[str, None] = {}
        kinds: set[str] = set()
        for rank, manifest in manifests.items():
            for name, about in manifest["variables"].items():
                kinds.add(about["kind"])
                variables.setdefault(name, []).append(rank)
            not_finite.update(map(tuple, manifest["summary"]["not_finite"]))
            caveats.update(dict.fromkeys(manifest["caveats"]))
        first = manifests[min(manifests)]
        return {
            "version": VERSION,
            "sequence": sequence,
            "time": first["time"],
            "world_size": first["world_size"],
            "variables": variables,
            "size": sum(file.stat().st_size for rank in manifests for file in self.part(rank).iterdir()),
            "has_optimizer": OPTIMIZER in kinds,
            "is_trained": any(manifest["is_trained"] for manifest in manifests.values()),
            "ancestors": sorted(ancestors),
            "not_finite": sorted(not_finite),
            "caveats": list(caveats),
        }

    def claim(self, checksum: str) -> bool:
        """Whether this rank is the first with such a tensor, and so the one to write it.

        A claim is an empty file, which takes no block of the disk. A thousand folders took over a second to remove.
        """
        claims = self.path / "claims"
        claims.mkdir(exist_ok=True)
        try:
            (claims / checksum).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def drop_claims(self) -> None:
        shutil.rmtree(self.path / "claims", ignore_errors=True)

    def remove(self) -> None:
        """Rename the save first, so that it is never seen half removed."""
        with contextlib.suppress(OSError):
            shutil.rmtree(self.path.rename(self.path.with_name(f"{self.name}.removed")))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Report whatever goes wrong in reading the save's files as damage."""
        try:
            yield
        except Refused:
            raise
        except PermissionError as error:
            raise Refused(f"{error.filename} cannot be read: {error.strerror}") from None
        except Exception as error:
            raise Damaged(f"{self.path} is damaged ({brief(error)})") from None

    def _read_json(self, file: Path) -> Any:
        content = json.loads(file.read_bytes())
        if content["version"] > VERSION:
            raise Refused(f"{self.path} has format version {content['version']}: upgrade nbdist to read it")
        return content


def _migrated(manifest: dict[str, Any], save: str) -> dict[str, Any]:
    """Give a manifest of version 1 the fields that version 2 has added."""
    if manifest["version"] > 1:
        return manifest
    is_periodic = not save.endswith("-000000")
    caveat = "It was made right after an optimizer step, before the rest of that turn of the loop had run."
    return manifest | {
        "values_checksum": None,
        "parents": [],
        "is_trained": True,
        "summary": {"rank": manifest["rank"], "moment": {}, "replicas": [], "not_finite": []},
        "caveats": [caveat] if is_periodic else [],
    }


def saves_in(folder: Path) -> list[Save]:
    """List the saves, whole or not. Whatever else the folder holds is not ours."""
    if folder.is_symlink() and not folder.exists():
        raise Refused(f"{folder} links to {folder.readlink()}, which is not there, as when its disk is not mounted")
    names = _names_in(folder)
    if "rank-0" in names and MANIFEST in _names_in(folder / "rank-0"):
        return [Save(folder, RENAMED)]
    return [Save(folder, name) for name in sorted(names) if SAVE_NAME.fullmatch(name)]


def new_save(folder: Path, stamp: str, number: int) -> Save:
    return Save(folder, f"save-{stamp}-{number:06}")


def _names_in(folder: Path) -> list[str]:
    """Use this in place of `exists`, since an NFS client remembers for a while that a name was missing."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def write_atomically(file: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, file.name)
        with open(draft, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
