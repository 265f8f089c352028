"""Which rank runs where: pure functions, given made-up machines."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist import OptionError
from nbdist._launch import placement
from nbdist._launch.options import Options
from nbdist._machine import limits
from nbdist._protocol.hosts import Gpu, HostFacts, Interface, Services

GIGABYTE = 1 << 30
NCCL = "cpu:gloo,cuda:nccl"
MIG = (Gpu(0, "GPU-a0", mig_uuids=("MIG-x1", "MIG-y2")), Gpu(1, "GPU-a1"))


def machine(gpus=4, name="a", cpus=16, memory=64 * GIGABYTE, cuda=True, **environment):
    gpus = tuple(Gpu(index, f"GPU-{name}{index}ff") for index in range(gpus)) if isinstance(gpus, int) else gpus
    return HostFacts(name, {}, cpus, memory, gpus, cuda, environment)


def place(*hosts, **options):
    options = Options(**options)
    placed = placement.place(options, [h if isinstance(h, tuple) else (h, options.num_processes) for h in hosts])
    return placed, placement.rank_plans(options, placed, Services("10.0.0.1", {"store": 5}), "run")


def devices(plans):
    """What each rank's device is called in CUDA_VISIBLE_DEVICES."""
    return [plan.environment["CUDA_VISIBLE_DEVICES"].split(",")[int(plan.device[5:])] for plan in plans]


def environment(host, **options):
    placed, _ = place(host, **options)
    return placement.host_environment(Options(**options), placed, placed.shares[0], Interface("eth1", "10.0.0.2"))


def test_by_default_each_gpu_gets_a_rank_and_nccl():
    placed, plans = place(machine())
    assert [plan.device for plan in plans] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
    assert (placed.backend, placed.notes) == (NCCL, ())


@pytest.mark.parametrize(
    ("host", "options", "note"),
    [
        (machine(0), {}, ""),
        (machine(0), {"backend": "nccl"}, "There is no GPU: gloo serves in place of NCCL."),
        (machine(cuda=False), {}, "a has GPUs, but its torch was built without CUDA."),
        (machine(CUDA_VISIBLE_DEVICES="0"), {"env": {"CUDA_VISIBLE_DEVICES": ""}}, ""),
    ],
)
def test_without_a_usable_gpu_there_are_two_cpu_ranks(host, options, note):
    placed, plans = place(host, **options)
    assert ([plan.device for plan in plans], placed.backend, " ".join(placed.notes)) == (["cpu"] * 2, "gloo", note)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("3,1", ["3", "1"]),
        (" 2, 0", ["2", "0"]),
        ("GPU-a2ff,GPU-a0", ["GPU-a2ff", "GPU-a0"]),
        ("1,-1,2", ["1"]),
        ("0,9,1", ["0"]),
        ("GPU-a", []),
        ("1,1", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, expected):
    found = placement.visible_devices(machine(), {"CUDA_VISIBLE_DEVICES": setting})
    assert [device.token for device in found] == expected


def test_gpu_ids_count_among_the_visible_ones():
    assert devices(place(machine(CUDA_VISIBLE_DEVICES="3,GPU-a1,2"), gpu_ids=[2, 1])[1]) == ["2", "GPU-a1"]
    with pytest.raises(OptionError, match="no GPU 2 on a: the visible GPUs are numbered 0 to 1"):
        place(machine(CUDA_VISIBLE_DEVICES="2,3"), gpu_ids=[2])


@pytest.mark.parametrize("inherited", [{}, {"CUDA_VISIBLE_DEVICES": "MIG-x1,MIG-y2,1"}])
def test_each_rank_sees_one_mig_instance_and_gloo_connects_them(inherited):
    placed, plans = place(machine(MIG, **inherited))
    seen = [(plan.environment["CUDA_VISIBLE_DEVICES"], plan.device) for plan in plans]
    assert seen == [("MIG-x1", "cuda:0"), ("MIG-y2", "cuda:0"), ("1", "cuda:0")]
    assert placed.backend == "gloo" and "MIG" in placed.notes[0]


@pytest.mark.parametrize(("options", "used"), [({"num_processes": 3}, "010"), ({"gpu_ids": [1, 1]}, "11")])
def test_ranks_share_gpus_over_gloo_and_are_told(options, used):
    placed, plans = place(machine(2), **options)
    assert (devices(plans), placed.backend) == (list(used), "gloo") and "share" in placed.notes[0]


def test_free_gpus_are_preferred():
    gpus = (Gpu(0, "GPU-0", memory_used=9 * GIGABYTE), Gpu(1, "GPU-1", memory_used=400 << 20))
    gpus += (Gpu(2, "GPU-2", memory_used=300 << 20, pids=(7,)), Gpu(3, "GPU-3"))
    assert devices(place(machine(gpus), num_processes=2)[1]) == ["1", "3"]
    assert devices(place(machine(gpus), num_processes=3)[1]) == ["1", "2", "3"]


def test_one_machine_under_two_names_divides_its_gpus_and_cores():
    placed, plans = place((machine(), 2), (machine(), 2))
    assert (devices(plans), placed.backend) == (["0", "1", "2", "3"], NCCL)
    found = placement.host_environment(Options(), placed, placed.shares[1], Interface("lo", "127.0.0.1"))
    assert found["OMP_NUM_THREADS"] == "4"


def test_a_host_without_a_gpu_is_named():
    placed, _ = place(machine(), machine(0, "b"))
    assert placed.backend == "gloo" and "no GPU on b" in placed.notes[0]


def test_threads_are_divided_unless_the_user_chose():
    assert [environment(machine(0), num_processes=n)["OMP_NUM_THREADS"] for n in (1, 3, 40)] == ["16", "5", "1"]
    assert environment(machine(OMP_NUM_THREADS="7"))["OMP_NUM_THREADS"] == "7"
    assert environment(machine(OMP_NUM_THREADS="7"), env={"OMP_NUM_THREADS": "9"})["OMP_NUM_THREADS"] == "9"


def test_the_users_interfaces_win():
    found = environment(machine(NCCL_SOCKET_IFNAME="^docker"))
    assert (found["GLOO_SOCKET_IFNAME"], found["NCCL_SOCKET_IFNAME"]) == ("eth1", "^docker")


def test_too_many_ranks_for_the_cores_or_the_memory():
    assert "40 ranks share 2 cores" in place(machine(0, cpus=2), num_processes=40)[0].notes[0]
    with pytest.raises(OptionError, match=r"8 ranks do not fit in the 1,024 MB .* at most 3"):
        place(machine(0, memory=GIGABYTE), num_processes=8, start_method="spawn")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(1, 6)), min_size=1, max_size=5))
def test_ranks_are_numbered_once_and_nccl_never_gets_a_gpu_twice(hosts):
    gpus = {"a": 4, "b": 2, "c": 0}
    placed, plans = place(*((machine(gpus[name], name), count) for name, count in hosts))
    expected = [(group, local) for group, (name, n) in enumerate(hosts) for local in range(n or gpus[name] or 2)]
    assert [(int(plan.environment["GROUP_RANK"]), plan.local_rank) for plan in plans] == expected
    assert [int(plan.environment["RANK"]) for plan in plans] == list(range(len(expected)))
    assert {int(plan.environment["WORLD_SIZE"]) for plan in plans} == {len(expected)}
    assert (placed.backend == NCCL) == (len({plan.gpu_uuid for plan in plans} - {""}) == len(plans))


def fake_root(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


V1, V2 = "sys/fs/cgroup/cpu,cpuacct/job", "sys/fs/cgroup/job"


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 12),
        ({f"{V2}/step/cpu.max": "max 100000", f"{V2}/cpu.max": "250000 100000"}, 3),
        ({f"{V2}/step/cpu.max": "6400000 100000"}, 12),
        ({f"{V1}/cpu.cfs_quota_us": "50000", f"{V1}/cpu.cfs_period_us": "100000"}, 1),
        ({f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_cores_stay_within_the_affinity_mask_and_every_cgroup(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    root = fake_root(tmp_path, {"proc/self/cgroup": "3:cpu,cpuacct:/job\n0::/job/step\n", **files})
    assert limits.usable_cpus(root) == cpus


def test_out_of_memory_kills_are_read_from_either_version_of_cgroups(tmp_path):
    for line, file in (("0::/job", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")):
        root = tmp_path / line[0]
        for path, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "under_oom 0\noom_kill 3")):
            assert limits.out_of_memory_kills(root) == 0
            (root / path).parent.mkdir(parents=True)
            (root / path).write_text(text)
        assert limits.out_of_memory_kills(root) == 3


def test_memory_stays_within_the_cgroup_whose_page_cache_gives_way(tmp_path):
    files = {"proc/self/cgroup": "0::/job", f"{V2}/memory.max": "5000", f"{V2}/memory.stat": "anon 1000\nfile 3500"}
    assert limits.available_memory(fake_root(tmp_path, files)) == 4000
