"""Checks a save against one rank's variables, and loads it into them."""

from __future__ import annotations

import importlib
import pickle
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist

from nbdist._torch.tensors import is_dtensor
from nbdist._training.errors import Refused, brief
from nbdist._training.saves import folder, pickling, slots
from nbdist._training.saves.folder import Damaged, Save
from nbdist._training.saves.index import Index, checkpoint_module
from nbdist._training.saves.merging import Merger
from nbdist._training.saves.slots import Slot
from nbdist._training.saves.writing import checksum_of_bytes
from nbdist._training.values import finder
from nbdist._training.values.fingerprint import fingerprint

# A user's own `load_state_dict` is the likeliest to fail, so the weights and the optimizers' state come after it.
# Plain values come last, since one that shares memory with a model is compared with the loaded weights.
_LOADING_ORDER = (slots.STATEFUL, slots.MODULE, slots.OPTIMIZER, slots.VALUE)


class Reader:
    """Only `load` and `load_random_state` change anything."""

    def __init__(self, save: Save, names: Sequence[str], namespace: dict[str, Any], device: torch.device) -> None:
        self.save = save
        self.slots: list[Slot] = []
        self.left_out: list[str] = []
        """The variables that are not loaded, since they differed between ranks and the world size has changed."""
        self.not_built: list[str] = []
        """The variables that are not loaded, since a framework has yet to make them."""
        self._names = names
        self._namespace = namespace
        self._device = device
        self._donors: dict[str, int] = {}
        """The rank from whose part each variable is loaded."""
        self._values: dict[int, tuple[dict[str, bytes], dict[str, Any]]] = {}
        with save.checking():
            self._manifests = save.manifests()
            self._index = Index(save, self._manifests)
            self._is_same_size = self._manifests[min(self._manifests)]["world_size"] == dist.get_world_size()
            ranks = [dist.get_rank()] if self._is_same_size else list(self._manifests)
            holders = {name: [r for r in ranks if name in self._manifests[r]["variables"]] for name in names}
        for name in names:
            if holders[name]:
                self._choose(name, holders[name])

    @property
    def is_all_of_the_save(self) -> bool:
        """Whether the variables will hold all that the save does, so that a later save can take its place."""
        saved = {name for manifest in self._manifests.values() for name in manifest["variables"]}
        is_incomplete = self.left_out or self.not_built or any(map(self._rounding, self.slots))
        return saved <= set(self._names) and not is_incomplete

    @property
    def is_trained(self) -> bool:
        return any(manifest["is_trained"] for manifest in self._manifests.values())

    def verify_files(self, share: int, shares: int) -> None:
        """Read this rank's share of the files that any rank will load."""
        with self.save.checking():
            entries = (entry for manifest in self._manifests.values() for entry in manifest["tensors"].values())
            keys = {self._index.key_of(entry) for entry in entries if entry["variable"] in self._names}
            self._index.verify(keys, share, shares)
            if self._is_same_size:
                self._values_of(dist.get_rank())

    def check_fit(self, peers: Mapping[int, tuple[int, ...]], targets: dict[int, tuple[str, str]]) -> list[str]:
        """Raise if a variable cannot take what was saved. Otherwise return what the user should know.

        `peers` has the ranks on which each weight should be equal, by its address. `targets` collects the variable and
        the checksum that go to each address.
        """
        caveats = []
        for slot in self.slots:
            if problem := self._misfit(slot, self._trial_state(slot.name, self._donors[slot.name])):
                raise Refused(f"`{slot.name}` is not built as the saved one was: {problem}")
            if slot.kind == slots.MODULE:
                own = self._own_tensors(slot)
                self._check_sharing(slot, own, targets)
                caveats += self._check_replicas(slot, own, peers)
                caveats += self._check_buckets(slot)
                caveats += self._check_mode(slot)
                caveats += self._rounding(slot)
        return caveats

    def load(self, merger: Merger) -> None:
        for slot in sorted(self.slots, key=lambda slot: _LOADING_ORDER.index(slot.kind)):
            donor = self._donors[slot.name]
            own = self._own_tensors(slot)
            entries = self._entries(slot.name, donor)
            parameters = slot.parameters()
            targets = {key: self._target(slot, key, entry, own.get(key), parameters) for key, entry in entries.items()}
            self._read_tensors(targets, entries)
            state = pickling.load(self._values_of(donor)[0][slot.name], targets.__getitem__)
            if slot.kind == slots.STATEFUL:  # its `load_state_dict` may well keep the tensors that it is given
                slot.load_state(merger.merge_tensors(slot.read(), state))
            elif self._was_a_class(slot.name, donor):
                for name, value in merger.merge(slot.read(), state).items():
                    setattr(slot.value, name, value)
            elif slot.kind == slots.VALUE:
                slot.value = merger.merge(slot.value, state)
                finder.assign(self._namespace, slot.name, slot.value)
            else:
                slot.load_state(state)

    def load_random_state(self) -> None:
        if not self._is_same_size:
            return
        state = self._values_of(dist.get_rank())[1]
        random.setstate(state["random"])
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(state["cuda"]), dtype=torch.uint8))

    # Choosing what to load

    def _choose(self, name: str, holders: list[int]) -> None:
        donor = holders[0]
        kind = self._manifests[donor]["variables"][name]["kind"]
        if not all(self._are_equal(name, donor, other) for other in holders[1:]):
            if kind in (slots.MODULE, slots.OPTIMIZER):
                raise Refused(
                    f"each rank saved its own `{name}`, which only a pool of {len(self._manifests)} ranks can load. "
                    "To load the rest, name it"
                )
            self.left_out.append(name)
            return
        is_on_every_rank = self._is_same_size or len(holders) == len(self._manifests)
        if not is_on_every_rank and kind == slots.VALUE:
            self.left_out.append(name)
            return
        is_defined = slots.is_defined(name, self._namespace)
        slot = Slot(name, slots.look_up(name, self._namespace) if is_defined else None)
        is_other_kind = slot.kind != kind or (self._was_a_class(name, donor) and not slot.is_a_class)
        if is_other_kind or not (is_defined or name.isidentifier()):
            if kind in (slots.OPTIMIZER, slots.STATEFUL) and self._is_inside_a_framework(name):
                self.not_built.append(name)
                return
            if is_defined:
                raise Refused(
                    f"`{name}` is now a {type(slot.value).__name__}, which is not what was saved. "
                    "Build it first, or name what to restore"
                )
            raise Refused(f"`{name}` is not defined. Run the cell that builds it, or name what to restore")
        self._donors[name] = donor
        self.slots.append(slot)

    def _was_a_class(self, name: str, rank: int) -> bool:
        return bool(self._manifests[rank]["variables"][name].get("is_a_class"))

    def _is_inside_a_framework(self, name: str) -> bool:
        """A Trainer makes its optimizer only once it trains, so the user cannot build that before a restore."""
        root = re.split(r"[.\[]", name)[0]
        return root != name and root in self._namespace and slots.is_a_librarys(self._namespace[root])

    def _are_equal(self, name: str, first: int, second: int) -> bool:
        """Whether two ranks have saved the same value of a variable."""
        if self._stored_keys(name, first) != self._stored_keys(name, second):
            return False
        if self._values_of(first)[0][name] == self._values_of(second)[0][name]:
            return True
        # Equal values may have other pickles, as a set of strings does.
        return fingerprint(self._trial_state(name, first)) == fingerprint(self._trial_state(name, second))

    def _stored_keys(self, name: str, rank: int) -> list[str]:
        """List a variable's keys, which hold checksums. Buffers are left out: DDP too just takes rank 0's."""
        return [entry["stored"] for entry in self._entries(name, rank).values() if not entry["buffer"]]

    # Checking

    def _trial_state(self, name: str, donor: int) -> Any:
        """Unpickle a variable. Weights and shards are left without values, and other tensors stay on the CPU."""
        entries = self._entries(name, donor)
        is_large = self._manifests[donor]["variables"][name]["kind"] in (slots.MODULE, slots.OPTIMIZER)
        tensors = {}
        for key, entry in entries.items():
            shape, dtype = self._index.layout_of(entry)
            is_needed = "shards" not in entry and (not is_large or "<" in key)  # "<" marks one within an object
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu" if is_needed else "meta")
        with self.save.checking():
            self._read_tensors({key: tensor for key, tensor in tensors.items() if not tensor.is_meta}, entries)
        pickled = self._values_of(donor)[0][name]
        try:
            return pickling.load(pickled, tensors.__getitem__)
        except Exception as error:
            raise Refused(f"the saved `{name}` cannot be unpickled ({brief(error)})") from None

    def _misfit(self, slot: Slot, state: Any) -> str:
        donor = self._donors[slot.name]
        own = self._own_tensors(slot)
        entries = self._entries(slot.name, donor)
        saved = self._manifests[donor]["variables"][slot.name]
        if slot.kind == slots.MODULE:
            if differing := sorted(state.keys() ^ slot.read().keys()):
                return f"only one of them has `{differing[0]}`"
            for key in sorted(entries.keys() & own.keys()):
                shape, _ = self._index.layout_of(entries[key])
                if shape != own[key].shape:
                    return f"`{key}` has the shape {list(own[key].shape)}, and had {list(shape)}"
        elif slot.kind == slots.OPTIMIZER:
            saved_sizes = _sizes_of_groups(state)
            sizes = _sizes_of_groups(slot.read())
            if len(saved_sizes) != len(sizes):
                return f"it had {len(saved_sizes)} parameter groups, and has {len(sizes)}. Add the same groups first"
            if saved_sizes != sizes or slot.describe()["shapes"] != saved["shapes"]:
                return "it has other parameters"
        elif any("shards" in entry and not is_dtensor(own.get(key)) for key, entry in entries.items()):
            return "it was a DTensor, and must be one again"
        if saved["algorithm"] and slot.algorithm and saved["algorithm"] != slot.algorithm:
            return f"it is {slot.algorithm}, and was {saved['algorithm']}"
        return ""

    def _check_sharing(self, slot: Slot, own: Mapping[str, Any], targets: dict[int, tuple[str, str]]) -> None:
        """After `best = model`, loading one of them would overwrite the other."""
        for key, entry in self._entries(slot.name, self._donors[slot.name]).items():
            if "checksum" in entry and key in own and not is_dtensor(own[key]) and own[key].numel():
                other, checksum = targets.setdefault(own[key].data_ptr(), (key, entry["checksum"]))
                if checksum != entry["checksum"]:
                    raise Refused(
                        f"`{key}` and `{other}` are now one tensor, but were saved with different values. "
                        "Give each its own, as with copy.deepcopy"
                    )

    def _check_replicas(self, slot: Slot, own: Mapping[str, Any], peers: Mapping[int, tuple[int, ...]]) -> list[str]:
        """Weights that a wrapper keeps equal get different values only if that was the true state of its run."""
        if not self._is_same_size or not self._has_unequal_replicas(slot, own, peers):
            return []
        manifest = self._manifests[dist.get_rank()]
        if manifest["version"] == 1:
            was_the_true_state = self.save.name.endswith("-000000")  # its periodic saves might be of different steps
        else:
            was_the_true_state = any(name == slot.name for name, _, _ in manifest["summary"]["replicas"])
        if not was_the_true_state:
            raise Refused(
                f"the ranks saved different weights for `{slot.name}`, which its wrapper needs to be equal. "
                "Restore it before you wrap it"
            )
        return [f"The replicas of `{slot.name}` differed between the ranks when it was made, and do so again."]

    def _has_unequal_replicas(self, slot: Slot, own: Mapping[str, Any], peers: Mapping[int, tuple[int, ...]]) -> bool:
        for key, entry in self._entries(slot.name, dist.get_rank()).items():
            if "checksum" not in entry or key not in own or is_dtensor(own[key]):
                continue
            for peer in peers.get(own[key].data_ptr(), ()):
                theirs = self._manifests[peer]["tensors"].get(key, entry) if peer in self._manifests else entry
                if theirs["stored"] != entry["stored"]:
                    return True
        return False

    def _check_mode(self, slot: Slot) -> list[str]:
        was_training = self._manifests[self._donors[slot.name]]["variables"][slot.name].get("is_training")
        if was_training and not slot.value.training:
            return [f"`{slot.name}` stays in eval() mode, though it was saved in train() mode."]
        return []

    def _rounding(self, slot: Slot) -> list[str]:
        """Say so if a model's dtype cannot hold the saved values."""
        own = self._own_tensors(slot) if slot.kind == slots.MODULE else {}
        for key, entry in self._entries(slot.name, self._donors[slot.name]).items():
            _, saved = self._index.layout_of(entry)
            if key in own and own[key].dtype != saved and own[key].dtype.itemsize <= saved.itemsize:
                return [f"`{slot.name}` was saved as {saved}, and is rounded to {own[key].dtype}."]
        return []

    def _check_buckets(self, slot: Slot) -> list[str]:
        saved = self._manifests[self._donors[slot.name]]["variables"][slot.name].get("has_settled_buckets")
        if not self._is_same_size or saved is None or slot.has_settled_buckets in (None, saved):
            return []
        return [
            f"On more than two ranks, DDP adds up the gradients of `{slot.name}` in another order in its first step, "
            "so the run goes on the same up to rounding."
        ]

    # Reading

    def _entries(self, name: str, rank: int) -> dict[str, Any]:
        return {key: entry for key, entry in self._manifests[rank]["tensors"].items() if entry["variable"] == name}

    def _values_of(self, rank: int) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Return a rank's pickles by variable, and its random state."""
        if rank not in self._values:
            with self.save.checking():
                file = self.save.part(rank) / folder.VALUES
                data = file.read_bytes()
                if self._manifests[rank]["values_checksum"] not in (None, checksum_of_bytes(data)):
                    raise Damaged(f"{file} is damaged: its bytes are not those that were saved")
                self._values[rank] = pickle.loads(data)
        return self._values[rank]

    def _read_tensors(self, targets: Mapping[str, torch.Tensor], entries: Mapping[str, Any]) -> None:
        if targets:
            by_key = {self._index.key_of(entries[key]): tensor.detach() for key, tensor in targets.items()}
            with checkpoint_module() as checkpoint, torch.no_grad():
                checkpoint.load(by_key, checkpoint_id=self.save.path, no_dist=True)

    def _own_tensors(self, slot: Slot) -> dict[str, torch.Tensor]:
        return dict(slots.tensors_by_key(slot.name, slot.read()))

    def _target(self, slot: Slot, key: str, entry: dict[str, Any], own: Any, parameters: Sequence[Any]) -> Any:
        """Return the tensor to load into. For a model or an optimizer that is its own, which costs no memory."""
        shape, dtype = self._index.layout_of(entry)
        if own is not None and own.shape == shape:
            if slot.kind == slots.MODULE or (slot.kind == slots.OPTIMIZER and own.dtype == dtype):
                return own
            if is_dtensor(own):
                return _like_saved(torch.empty_like(own, dtype=dtype, requires_grad=False), entry)
        index = key.removeprefix(f"{slot.name}.state.").partition(".")[0]
        if slot.kind == slots.OPTIMIZER and index.isdigit():
            parameter = parameters[int(index)]
            if parameter.shape == shape and (len(shape) or "shards" in entry):
                return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            if "shards" in entry and is_dtensor(parameter):  # as Adafactor's factors are
                module = importlib.import_module("torch.distributed.tensor")
                placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in entry["shards"]]
                return module.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
        return _like_saved(torch.empty(shape, dtype=dtype, device=self._device if entry["on_gpu"] else "cpu"), entry)


def _sizes_of_groups(state: Mapping[str, Any]) -> list[int]:
    return [len(group["params"]) for group in state["param_groups"]]


def _like_saved(tensor: torch.Tensor, entry: dict[str, Any]) -> torch.Tensor:
    tensor.requires_grad_(entry["requires_grad"])
    return torch.nn.Parameter(tensor, entry["requires_grad"]) if entry["parameter"] else tensor
