"""Pools on GPUs, and the table with which a run ends.

NBDIST_GPU_RANKS divides the tests between runs: `2` keeps those with up to two ranks, and `4` those with more.
"""

import collections
import os
import subprocess
import sys

import pytest

from nbdist._launch.placement import visible_devices
from nbdist._machine.survey import survey_host
from support.scripts import launch

SIZES = (2, 4)
MAX_WARM_RANKS = 8
VERSIONS = "import torch; print(f'torch {torch.__version__}, NCCL', '.'.join(map(str, torch.cuda.nccl.version())))"


def chosen_sizes():
    words = os.environ.get("NBDIST_GPU_RANKS", "").replace(",", " ").split()
    if not set(words) <= set(map(str, SIZES)):
        raise pytest.UsageError("NBDIST_GPU_RANKS must be 2, 4 or 2,4")
    return [size for size in SIZES if str(size) in words or not words]


def leave_to_another_run(size):
    if (2 if size <= 2 else 4) not in chosen_sizes():
        pytest.skip("left out by NBDIST_GPU_RANKS")


@pytest.fixture(scope="session")
def devices():
    return visible_devices(survey_host(), os.environ)


@pytest.fixture(scope="session")
def gpus(devices):
    if not devices:
        (pytest.fail if os.environ.get("NBDIST_NEEDS_GPU") else pytest.skip)("needs a GPU, and a CUDA build of torch")
    return len(devices)


@pytest.fixture(autouse=True)
def _other_tests_run_with_the_small_pools(request):
    if not {"gpu_pool", "gpu_job"} & set(request.fixturenames):
        leave_to_another_run(1)


@pytest.fixture
def gpu_pool(request, gpus, devices, warm_pool, _pools):
    """`gpu_pool(2, [0])` gives two ranks on the first GPU. Further options go to `nbdist.start`."""
    in_use = []

    def get(size, gpu_ids, env=None, **options):
        leave_to_another_run(size)
        request.node.user_properties.append(("ranks", size))
        if max(gpu_ids) >= gpus:
            pytest.skip(f"needs {max(gpu_ids) + 1} GPUs")
        env = {"CUDA_VISIBLE_DEVICES": ",".join(device.token for device in devices), **(env or {})}
        end_old_pools(_pools, in_use)
        in_use.append(warm_pool(size, gpu_ids=tuple(gpu_ids), env=env, **options))
        key = next(key for key, session in _pools.items() if session is in_use[-1])
        _pools[key] = _pools.pop(key)  # the most recently used comes last
        end_old_pools(_pools, in_use)
        backend = "NCCL" if "nccl" in in_use[-1].description else "gloo"
        request.node.user_properties.append(("backend", backend + ", shared GPU" * (size > len(set(gpu_ids)))))
        return in_use[-1]

    return get


def end_old_pools(pools, in_use):
    """Each warm rank holds a CUDA context, and the libraries that it has imported."""
    for key, session in list(pools.items()):
        too_many = sum(each.world_size for each in pools.values()) > MAX_WARM_RANKS
        if not session.is_alive or (too_many and session not in in_use):
            pools.pop(key).shutdown()


@pytest.fixture
def nccl_pool(gpus, gpu_pool):
    """A pool that runs NCCL: with a GPU for each rank if there are enough, and unless `gpu_ids` names fewer."""

    def get(size, gpu_ids=None, **options):
        gpu_ids = gpu_ids or range(min(size, gpus))
        session = gpu_pool(size, gpu_ids, **({"backend": "nccl"} if len(gpu_ids) < size else {}), **options)
        assert "nccl" in session.description
        return session

    return get


@pytest.fixture(params=chosen_sizes(), ids=lambda size: f"{size} ranks")
def nccl(request, nccl_pool):
    return nccl_pool(request.param)


@pytest.fixture
def gpu_job(gpus, tmp_path):
    """`gpu_job(2, "job.py")` runs that script of `tmp_path` on two ranks, which see the GPUs that the tests see."""

    def run(size, *words):
        leave_to_another_run(size)
        if gpus < size:
            pytest.skip(f"needs {size} GPUs")
        env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
        return launch(tmp_path, "--nproc-per-node", str(size), *words, env=env)

    return run


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    phases = collections.defaultdict(list)
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport) and report.nodeid.startswith("tests/gpu/"):
                phases[report.nodeid].append(report)
    tests = {name: reports for name, reports in phases.items() if not any(map(was_left_out, reports))}
    if tests and (found := visible_devices(survey_host(), os.environ)):
        terminalreporter.write_line("\n".join(["", describe_machine(found), "", *table(tests), ""]))


def was_left_out(report):
    return report.skipped and "NBDIST_GPU_RANKS" in str(report.longrepr)


def describe_machine(devices):
    names = collections.Counter(device.gpu.name for device in devices)
    versions = subprocess.run([sys.executable, "-c", VERSIONS], capture_output=True, text=True).stdout.strip()
    return f"{', '.join(f'{count} × {name}' for name, count in names.items())}, {versions or 'torch without NCCL'}"


def table(tests):
    """Markdown, from the reports of each test's set-up, call and tear-down."""
    rows, failures = collections.defaultdict(collections.Counter), []
    for name, reports in tests.items():
        pool = dict(pair for report in reports for pair in report.user_properties)
        outcomes = {report.outcome for report in reports}
        outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
        if outcome == "passed" and not any(report.when == "call" for report in reports):
            continue  # the run was interrupted here
        group = name.partition("::")[0].removeprefix("tests/gpu/test_").removesuffix(".py").replace("_", " ")
        row = rows[group, str(pool.get("ranks", "")), pool.get("backend", "")]
        row.update({outcome: 1, "seconds": sum(report.duration for report in reports)})
        if outcome == "failed":
            failures.append(f"- `{name}`")
    rows = {**dict(sorted(rows.items())), ("**All**", "", ""): sum(rows.values(), collections.Counter())}
    lines = ["| Tests | Ranks | Backend | Passed | Failed | Skipped | Seconds |", "|---|--:|---|--:|--:|--:|--:|"]
    for heads, row in rows.items():
        counts = [f"{row[column]:.0f}" for column in ("passed", "failed", "skipped", "seconds")]
        lines.append(f"| {' | '.join([*heads, *counts])} |")
    return [*lines, "", "Failed:", "", *failures] if failures else lines
