"""The time to judge many ranks, and the memory of a long profile."""

import pickle
import time

from nbdist._diagnosis.profile.verdict import judge_profile
from nbdist._protocol.phases import Phase
from profiles.causes import quiet_session
from support.simulated_steps import data_parallel

RANKS = 1024
PLANTED = {
    "a straggler": (lambda rank, step: {Phase.FORWARD: 0.05 * (rank == 777)}, 1),
    "collections in turn": (lambda rank, step: {Phase.GC: 0.1 * (rank == step * 37 % RANKS)}, 1),
    "a straggler, 200 operations a step": (lambda rank, step: {Phase.FORWARD: 0.05 * (rank == 777)}, 200),
}
LONG_RUN = """
import psutil
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
x = torch.randn(8, 8)
sizes = []
for step in range(1, 100_001):
    model(x).square().mean().backward()
    dist.all_reduce(model.bias.grad)
    optimizer.step()
    optimizer.zero_grad()
    if step in (100, 10_000, 50_000, 100_000):
        sizes.append(round(psutil.Process().memory_info().rss / 2**20, 1))
"""


def many_ranks(words, verbose):
    print(f"| Planted in {RANKS:,} ranks | Found | Promised | True | Unpickling | Judging |\n|---|---|---|---|---|---|")
    _, healthy = data_parallel(2, 10)
    for name, (extra, buckets) in PLANTED.items():
        recordings, seconds = data_parallel(RANKS, 100 if buckets == 1 else 8, extra, buckets=buckets)
        sent = [pickle.dumps(recording) for recording in recordings]
        del recordings
        began = time.perf_counter()
        received = [pickle.loads(data) for data in sent]
        loaded = time.perf_counter()
        _, (first, *_) = judge_profile(received, range(RANKS), {rank: f"node{rank // 8}" for rank in range(RANKS)})
        times = f"{loaded - began:.2f} s | {time.perf_counter() - loaded:.2f} s"
        print(f"| {name} | {first.code} | {first.speedup:.2f} | {seconds / healthy:.2f} | {times} |", flush=True)


def many_steps(words, verbose):
    with quiet_session(1) as session:
        report = session.run(LONG_RUN, profile=True).report
        print(f"{report.profile.steps:,} steps were measured. Warnings of growth: {len(report.profile.growth)}.")
        print(f"Rank 0 had {session.pull('sizes', 0)} MiB after 100, 10,000, 50,000 and 100,000 steps.")
