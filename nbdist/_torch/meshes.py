"""Device meshes and the placements of DTensors."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from nbdist._torch import process_groups
from nbdist._torch.names import assign, assign_if_present


def is_strided_shard(placement: object) -> bool:
    """Whether this is the placement that FSDP2 gives a dimension which tensor parallelism has already split."""
    return type(placement).__name__ == "_StridedShard"


def state_of(mesh: Any) -> dict[str, Any]:
    """Return the mesh's attributes without its groups, which cannot be pickled."""
    state = dict(vars(mesh))
    if "_pg_registry" in state:  # torch 2.8 has none
        state["_pg_registry"] = {}
    return state


def fill(mesh: Any, state: dict[str, Any]) -> None:
    """Make an empty mesh this rank's own, from another rank's `state_of`.

    This raises unless this rank is in the same groups, as it is in a mesh of one dimension.
    """
    groups = {name: process_groups.group_named(name) for name in state.get("_dim_group_names", ())}
    vars(mesh).update(state)
    assign_if_present(mesh, "_pg_registry", groups)
    assign_if_present(mesh, "_rank", dist.get_rank())
    (coordinate,) = (mesh.mesh == dist.get_rank()).nonzero().tolist()
    list_or_tuple = type(state["_coordinate_on_dim"])
    assign(mesh, "_coordinate_on_dim", list_or_tuple(coordinate))
