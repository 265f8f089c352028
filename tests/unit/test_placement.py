"""Which rank runs where: pure functions, given made-up machines."""

import dataclasses
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist import OptionError
from nbdist._launch import placement, routes
from nbdist._launch.options import Options, ScriptLayout
from nbdist._machine import limits, survey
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


@pytest.mark.parametrize(
    "hosts",
    [[(machine(1), 4)], [(machine(MIG), 3)], [(machine(1), 2), (machine(2, "b"), 2)], [(machine(1), 1)] * 2],
    ids=["one GPU", "MIG", "two machines", "one machine under two names"],
)
def test_for_nccl_on_shared_gpus_each_rank_poses_as_a_host(hosts):
    placed, plans = place(*hosts, backend="nccl")
    assert placed.nccl_over_sockets and {placed.backend, *(plan.backend for plan in plans)} == {NCCL}
    assert len({plan.environment["NCCL_HOSTID"] for plan in plans}) == len(plans)
    assert {(plan.environment["NCCL_NET"], plan.environment["NCCL_MNNVL_ENABLE"]) for plan in plans} == {
        ("Socket", "0")
    }
    assert place(*hosts)[0].backend == "gloo"


@pytest.mark.parametrize("backend", [None, "nccl", "NCCL", "cuda:nccl", "cuda:nccl,cpu:gloo"])
def test_with_a_gpu_each_nccl_keeps_its_fast_transports(backend):
    placed, plans = place(machine(), backend=backend)
    assert (placed.backend, placed.nccl_over_sockets) == (NCCL, False)
    assert not any(name.startswith("NCCL") for plan in plans for name in plan.environment)


def test_nccl_is_not_tried_where_a_host_has_no_gpu():
    placed, _ = place((machine(1), 2), machine(0, "b"), backend="nccl")
    assert (placed.backend, placed.nccl_over_sockets) == ("gloo", False)


def test_a_failed_trial_leaves_plain_gloo_and_says_why():
    placed = place((machine(1), 2), backend="nccl")[0].after_trial("rank 1 was killed by SIGSEGV")
    assert (placed.backend, placed.nccl_over_sockets) == ("gloo", False) and "SIGSEGV" in placed.notes[0]


@pytest.mark.parametrize(
    ("host", "count", "bypassed"),
    [(machine(2), 2, False), (machine(2), 3, True), (machine(MIG), 2, True), (machine(0), 2, False)],
)
def test_accelerate_is_kept_from_taking_local_rank_for_a_device_only_where_it_is_none(host, count, bypassed):
    assert ("ACCELERATE_BYPASS_DEVICE_MAP" in environment(host, num_processes=count)) == bypassed
    assert [plan.environment["LOCAL_RANK"] for plan in place(host, num_processes=count)[1]] == list("012"[:count])


def test_only_an_option_can_wake_the_watchdog():
    names = ("BLOCKING_WAIT", "RETHROW_CUDA_ERRORS", "DUMP_ON_TIMEOUT", "WAIT_TIMEOUT_DUMP_MILSEC", "DESYNC_DEBUG")
    settings = {f"TORCH_NCCL_{name}": "1" for name in names}
    assert {environment(machine(**settings))[name] for name in settings} == {"0"}
    assert {environment(machine(), env=settings)[name] for name in settings} == {"1"}


ROCM = """
import os, types
assert "HIP_VISIBLE_DEVICES" not in os.environ
print("a warning")
card = types.SimpleNamespace(uuid="XX", name="Instinct", total_memory=1 << 36)
cuda = types.SimpleNamespace(device_count=lambda: 3, get_device_properties=lambda index: card)
"""


@pytest.fixture
def rocm_torch(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__, cuda, hip = '2.11.0+rocm7.1', None, '7.1'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,0")
    return tmp_path / "torch/__init__.py"


def test_on_rocm_the_gpus_are_found_by_a_torch_in_another_process(rocm_torch):
    rocm_torch.write_text(ROCM)
    host = survey.survey_host()
    assert [gpu.name for gpu in host.gpus] == ["Instinct"] * 3 and "torch" not in sys.modules
    placed, plans = place(host)
    assert (devices(plans), placed.backend, placed.notes) == (["2", "0"], NCCL, ())
    assert "ACCELERATE_USE_CPU" not in environment(host)
    assert place(host, gpu_ids=[1])[1][0].environment["HIP_VISIBLE_DEVICES"] == "0"
    assert place(host, backend="gloo")[0].backend == "gloo"


def test_a_rocm_driver_that_fails_leaves_the_cpu(rocm_torch):
    rocm_torch.write_text("raise RuntimeError('No HIP GPUs are available')")
    placed, plans = place(survey.survey_host(), backend="nccl")
    assert (plans[0].device, placed.backend) == ("cpu", "gloo") and "no GPU" in placed.notes[0]


def test_intel_gpus_are_left_to_the_user_who_names_their_backend():
    host = dataclasses.replace(machine(0, cuda=False), torch_has_xpu=True)
    placed, _ = place(host, backend="cpu:gloo,xpu:xccl")
    assert placed.backend == "cpu:gloo,xpu:xccl" and "Intel" in placed.notes[0]
    assert "ACCELERATE_USE_CPU" not in environment(host, backend=placed.backend)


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


def test_nccl_conf_is_read_as_nccl_reads_it(tmp_path, monkeypatch):
    lines = ("#NCCL_SOCKET_IFNAME=a", "NCCL_SOCKET_IFNAME = b", "NCCL_SOCKET_IFNAME==ib0,ib1", "NCCL_SOCKET_IFNAME=d")
    (tmp_path / ".nccl.conf").write_text("\n".join(lines))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("NCCL_CONF_FILE", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    assert environment(survey.survey_host())["NCCL_SOCKET_IFNAME"] == "=ib0,ib1"
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "missing"))
    assert environment(survey.survey_host())["NCCL_SOCKET_IFNAME"] == "=eth1"


def test_nccl_gets_every_interface_that_works_and_is_as_fast_as_the_chosen_one():
    speeds = {"eth0": 1000, "ib0": 10**5, "ib1": 10**5, "ib2": 10**5, "ib3": 10**5}
    cards = [Interface(name, f"10.{number}.0.1", speed=speed) for number, (name, speed) in enumerate(speeds.items())]
    calls = {(1, card.address): "" for card in cards[:4]}
    others = routes.equals_of(cards[1], 1, cards, {0: calls, 1: {}, 2: {**calls, (1, "10.3.0.1"): "no answer"}})
    placed, _ = place(machine())
    found = placement.host_environment(Options(), placed, placed.shares[0], cards[1], others)
    assert (found["NCCL_SOCKET_IFNAME"], found["GLOO_SOCKET_IFNAME"]) == ("=ib0,ib1", "ib0")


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


@pytest.mark.parametrize(
    ("options", "heals"),
    [({}, True), ({"script_layout": ScriptLayout()}, False), ({"script_layout": ScriptLayout(), "keep": "job"}, True)],
)
def test_only_a_script_that_is_not_kept_goes_without_healing(options, heals):
    _, plans = place(machine(2), num_processes=2, **options)
    assert [plan.heals for plan in plans] == [heals, heals]
