"""The views of %dist_show, for more tensors and ranks than a test's pool has."""

import pytest

from nbdist._protocol.facts import Memory
from nbdist._protocol.memory import Inventory, VariableSummary
from nbdist._protocol.sharding import Mesh, Shard, Sharding
from nbdist._views.memory import inventory_view
from nbdist._views.sharding import sharding_view
from nbdist._views.sharding_folds import fold_names


def test_folded_names_cover_exactly_their_tensors():
    names = [f"layers.{n}.experts.{m}.w" for n in range(3) for m in range(2)] + ["layers.5.experts.0.w", "head"]
    assert fold_names(names) == ["layers.{0-2}.experts.{0-1}.w", "layers.5.experts.0.w", "head"]


def test_the_views_of_a_large_job_are_bounded():
    ranks, mesh = range(64), Mesh((8, 8), tuple(range(64)), ("<dp>", "tp"))

    def cut(rows):
        parts = [((rank * rows, (rank + 1) * rows),) for rank in ranks]
        return {r: Shard((64 * rows,), (rows,), "float32", "cuda", (parts[r],), "Shard(0)", mesh) for r in ranks}

    def whole(rank, size):
        return {rank: Shard((size,), (size,), "float32", "cuda", (((0, size),),))}

    tensors = {f"<b>.{n}.w{n % 100}": cut(1 + n % 100) for n in range(500)}
    tensors |= {f"own{n}": whole(n % 64, 1 + n) for n in range(1000)}
    view = sharding_view(Sharding("model", dict.fromkeys(ranks, "Model"), tensors, 0, {}, {}))
    assert len(view.html) < 250_000 and view.text.count("\n") < 500 and "Left out: 420 tensors" in view.text
    assert "<b>." not in view.html and "<dp>" not in view.html

    memory = [Memory("cuda", rank << 30, 0, 0, 0, rank << 30, rank << 30, 80 << 30, rank) for rank in ranks]
    variables = {rank: tuple(VariableSummary(f"x{n}", "int", str(rank), 0) for n in range(200)) for rank in ranks}
    view = inventory_view(Inventory(memory, variables, 0, [], {}))
    assert len(view.html) < 100_000 and "Rank 63 holds the most" in view.text


@pytest.mark.parametrize(("in_graphs", "is_named"), [(100 << 20, True), (10 << 20, False), (0, False)])
def test_a_variable_whose_graphs_hold_most_of_its_memory_is_named(in_graphs, is_named):
    variables = {0: (VariableSummary("history", "list", "40 items", 101 << 20, in_graphs),)}
    view = inventory_view(Inventory([Memory("cpu", 0, 0, 0, 101 << 20)], variables, 0, [], {}))
    assert ("`history` keeps 100 MiB of activations alive" in view.text) == is_named
