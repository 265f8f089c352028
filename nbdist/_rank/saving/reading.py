"""Loads a save into one rank's variables."""

from __future__ import annotations

import functools
import importlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist

from nbdist._guard.models.state import brief
from nbdist._guard.models.tensors import is_dtensor
from nbdist._rank.saving import folder, slots
from nbdist._rank.saving.folder import Save
from nbdist._rank.saving.slots import Slot
from nbdist._rank.saving.writing import as_plain_errors, unpickle, without_tensors
from nbdist._rank.transfer import Refused


class Reader:
    """The constructor checks all that can be checked, and only `load` changes variables."""

    def __init__(self, save: Save, names: Sequence[str], namespace: dict[str, Any], device: torch.device) -> None:
        self.slots: list[Slot] = []
        self.left_out: list[str] = []
        """The variables that are not loaded, since they differed between ranks and the world size has changed."""
        self._save = save
        self._namespace = namespace
        self._device = device
        self._manifests = save.manifests()
        self._same_size = next(iter(self._manifests.values()))["world_size"] == dist.get_world_size()
        self._with_random_state = self._same_size and not names
        self._donors: dict[str, int] = {}
        self._values = functools.cache(lambda rank: pickle.loads((save.part(rank) / folder.VALUES).read_bytes()))
        with as_plain_errors() as checkpoint:
            self._index = checkpoint.FileSystemReader(save.path).read_metadata()
        self._check_files()
        ranks = [dist.get_rank()] if self._same_size else list(self._manifests)
        saved = dict.fromkeys(name for rank in ranks for name in self._manifests[rank]["variables"])
        for name in (name for name in saved if name in names or not names):
            self._prepare(name, [rank for rank in ranks if name in self._manifests[rank]["variables"]])

    def load(self) -> None:
        for slot in self.slots:
            self._load(slot, self._donors[slot.name])
        if self._with_random_state:
            _set_random_state(self._values(dist.get_rank())[1])

    def _load(self, slot: Slot, donor: int) -> None:
        entries, own = self._manifests[donor]["tensors"], self._own_tensors(slot)
        wanted: dict[str, torch.Tensor] = {}

        def tensor_for(key: str) -> torch.Tensor:
            if (stored := self._stored(entries[key])) not in wanted:
                wanted[stored] = self._place(slot, key, entries[key], own.get(key))
            return wanted[stored]

        state = unpickle(self._values(donor)[0][slot.name], tensor_for)
        with as_plain_errors() as checkpoint, torch.no_grad():
            checkpoint.load({key: t.detach() for key, t in wanted.items()}, checkpoint_id=self._save.path, no_dist=True)
        slot.write(state, self._namespace)

    def _check_files(self) -> None:
        ends: dict[str, int] = {}
        for place in self._index.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name, end in ends.items():
            if not (file := self._save.path / name).is_file() or file.stat().st_size < end:
                raise Refused(f"{file} is missing or cut short, as after a copy that did not finish")

    def _prepare(self, name: str, ranks: list[int]) -> None:
        donor, about = ranks[0], self._manifests[ranks[0]]["variables"][name]
        if len({self._summary(name, rank) for rank in ranks}) > 1:
            if about["kind"] in (slots.MODULE, slots.OPTIMIZER):
                raise Refused(
                    f"each rank saved its own `{name}`, which only a pool of {len(self._manifests)} ranks can load. "
                    "To load the rest, name it"
                )
            self.left_out.append(name)
            return
        try:
            value = slots.look_up(name, self._namespace)
        except Refused as error:
            if about["kind"] != slots.VALUE or not name.isidentifier():
                raise Refused(f"{error}. Run the cell that builds it, and try again") from None
            value = None
        slot = Slot(name, value)
        if slot.kind != about["kind"]:
            raise Refused(f"`{name}` is now a {type(slot.value).__name__}, which is not what was saved")
        try:
            state = without_tensors(self._values(donor)[0][name])
        except Exception as error:
            raise Refused(f"the saved `{name}` cannot be unpickled ({brief(error)})") from None
        self._check_fit(slot, state, donor)
        self._donors[name] = donor
        self.slots.append(slot)

    def _summary(self, name: str, rank: int) -> tuple[Any, ...]:
        """What must be equal on the ranks. Buffers, such as BatchNorm's, may differ: DDP too just takes rank 0's."""
        manifest = self._manifests[rank]
        tensors = (t["stored"] for t in manifest["tensors"].values() if t["variable"] == name and not t["buffer"])
        return manifest["variables"][name]["checksum"], *tensors

    def _check_fit(self, slot: Slot, state: Any, donor: int) -> None:
        manifest, own = self._manifests[donor], self._own_tensors(slot)
        entries = {key: entry for key, entry in manifest["tensors"].items() if entry["variable"] == slot.name}
        problem = ""
        if slot.kind == slots.MODULE:
            now = slot.read()
            problem = next((f"only one of them has `{key}`" for key in sorted(state.keys() ^ now.keys())), "")
            for key in entries.keys() & own.keys():
                if (saved := self._index.state_dict_metadata[self._stored(entries[key])].size) != own[key].shape:
                    problem = f"`{key}` has the shape {list(own[key].shape)}, and had {list(saved)}"
        elif slot.kind == slots.OPTIMIZER:
            groups = [[len(group["params"]) for group in each["param_groups"]] for each in (state, slot.read())]
            shapes = [list(parameter.shape) for parameter in slot.parameters()]
            if groups[0] != groups[1] or shapes != manifest["variables"][slot.name]["shapes"]:
                problem = "it has other parameters"
            elif (algorithm := manifest["variables"][slot.name]["algorithm"]) != slot.algorithm:
                problem = f"it is {slot.algorithm}, and was {algorithm}"
        elif any("shards" in entry and not is_dtensor(own.get(key)) for key, entry in entries.items()):
            problem = "it was a DTensor, and must be one again"
        if problem:
            raise Refused(f"`{slot.name}` is not built as the saved one was: {problem}")

    def _stored(self, entry: dict[str, Any]) -> str:
        """The first rank's tensors go by their plain keys."""
        key: str = entry["stored"]
        return key if key in self._index.state_dict_metadata else key.rpartition("@")[0]

    def _own_tensors(self, slot: Slot) -> dict[str, torch.Tensor]:
        return dict(slots.tensors_by_key(slot.name, slot.read()))

    def _place(self, slot: Slot, key: str, entry: dict[str, Any], own: Any) -> Any:
        """The tensor to load into: if possible the present one, which costs no memory and keeps its aliases."""
        saved = self._index.state_dict_metadata[self._stored(entry)]
        shape, dtype = saved.size, saved.properties.dtype
        if own is not None and own.shape == shape:
            is_shared = slot.kind != slots.VALUE or is_dtensor(own) or (own.requires_grad and own.is_leaf)
            if slot.kind == slots.MODULE or (is_shared and own.dtype == dtype):
                return own
        index = key.removeprefix(f"{slot.name}.state.").partition(".")[0]
        if slot.kind == slots.OPTIMIZER and index.isdigit():
            parameter = slot.parameters()[int(index)]
            if parameter.shape == shape and (len(shape) or "shards" in entry):
                return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            if "shards" in entry and is_dtensor(parameter):  # as Adafactor's factors are
                module = importlib.import_module("torch.distributed.tensor")
                placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in entry["shards"]]
                return module.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
        tensor = torch.empty(shape, dtype=dtype, device=self._device if entry["on_gpu"] else "cpu")
        tensor.requires_grad_(entry["requires_grad"])
        return torch.nn.Parameter(tensor, entry["requires_grad"]) if entry["parameter"] else tensor


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8))
