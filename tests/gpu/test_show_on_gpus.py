"""What nbdist shows of tensors on GPUs: their memory, and their shapes in an error report."""

from support import wait_until
from support.faults import failure_of

TRAINED = """
import os, time
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(256, 256, bias=False).to(device))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2, 256, device=device)).sum().backward()
optimizer.step()
"""
SHARD = 128 * 256 * 4


def test_the_parts_add_up_to_torchs_count_also_when_memory_runs_out(gpu_pool):
    session = gpu_pool(2, [0, 1])
    session.run(f"{TRAINED}counts = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()")
    on_gpus = [each for each in session.show().memory if each.device == "cuda"]
    assert [each.parts[:3] for each in on_gpus] == [(SHARD, SHARD, 2 * SHARD)] * 2
    assert [each.peak for each in on_gpus] == [peak for _, peak in session.pull("counts")]
    assert all(4 * SHARD <= each.total <= now for each, (now, _) in zip(on_gpus, session.pull("counts"), strict=True))

    fill = "def fill():\n    held = torch.ones(1 << 20, device=device)\n    torch.empty(1 << 40, device=device)\nfill()"
    report = failure_of(session, fill).report
    assert report.summary.startswith("ranks 0-1 raised OutOfMemoryError: CUDA out of memory.")
    assert sorted((each.rank, each.optimizer, each.other >= 4 << 20) for each in report.memory) == [
        (0, 2 * SHARD, True),
        (1, 2 * SHARD, True),
    ]


def test_it_answers_while_a_gpu_waits_for_a_peer(gpu_pool, tmp_path):
    session = gpu_pool(2, [0, 1])
    session.run(f"{TRAINED}total = torch.ones(1, device=device)\ndist.all_reduce(total)")
    wait = f"while rank and not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
    cached = "torch.empty(1 << 24, device=device)"
    # Whichever thread collects this needs the allocator's lock, which empty_cache holds.
    garbage = "cycle = [torch.ones(8, device=device)]; cycle.append(cycle); del cycle"
    session.submit(f"{cached}\n{wait}\ndist.all_reduce(total)\n{garbage}\ntorch.cuda.empty_cache()\ntotal.item()")
    try:
        wait_until(lambda: session.status()[0].state == "waiting")
        session.peek("len([[] for _ in range(100_000)])")
        assert session.show("model").absent == session.show().absent == {}
    finally:
        (tmp_path / "go").touch()
    session.wait()


def test_tensors_are_compared_only_with_a_rank_that_cannot_have_run_ahead(gpu_pool):
    session = gpu_pool(2, [0, 1])
    session.run("""
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
optimizer = torch.optim.SGD(model.parameters())
batches = [torch.ones(2 + rank, device=device), torch.ones(1, 2, device=device)]
dist.all_reduce(total := torch.ones(1, device=device))
""")
    queued = "for x in batches:\n    assert rank == 0, x\n    dist.all_reduce(total)\n    len(x) == 1 and total.item()"
    assert failure_of(session, queued).report.causes[0].healthy_tensors == []
    training = "for x in batches:\n    model(x).sum().backward()\n    optimizer.step()"
    assert [each.shape for each in failure_of(session, training).report.causes[0].healthy_tensors][:1] == ["[2]"]
