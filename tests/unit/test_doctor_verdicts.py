"""The doctor's verdicts on software, memory and GPUs."""

import collections
import dataclasses
import os
import shutil
import socket
from importlib import metadata

import pytest

from nbdist._launch.options import Options
from nbdist._machine import limits
from nbdist._protocol.hosts import Gpu, HostFacts
from nbdist._tools.doctor import machine, software


def test_an_old_package_is_named_with_the_command_that_upgrades_it(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "1.13.1+cu117" if name == "torch" else real(name))
    verdict = software.versions()
    assert verdict.status == "failed" and "has torch 1.13.1" in verdict.finding and "install 'torch>=" in verdict.fix


def test_missing_front_end_extensions_are_named(monkeypatch, tmp_path):
    (tmp_path / "anywidget").mkdir()
    monkeypatch.setattr("jupyter_core.paths.jupyter_path", lambda *_: [tmp_path])
    verdict = software.widgets()
    assert verdict.status == "warning" and "`pip install jupyterlab_widgets`" in verdict.fix


def test_a_containers_small_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(64 << 20))
    verdict = machine.shared_memory(str(tmp_path))
    assert verdict.status == "warning" and "0.07 GB" in verdict.finding and "--shm-size" in verdict.fix


def test_little_memory(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 400_000_000)
    verdict = machine.memory()
    assert verdict.status == "warning" and "0.4 GB" in verdict.finding and "nbdist ps" in verdict.fix


def test_a_host_name_that_does_not_resolve(monkeypatch):
    def unknown(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    verdict = machine.host_name()
    assert verdict.status == "warning" and "/etc/hosts" in verdict.fix


BUSY = Gpu(0, "GPU-a", "Model", 80 * 10**9, 30 * 10**9, pids=(os.getpid(),))


SERVER = HostFacts("server", {}, 8, 10**11, (BUSY, Gpu(1, "GPU-b", "Model", 80 * 10**9)), torch_has_cuda=True)


def test_gpus_are_listed_with_who_uses_them():
    verdict = machine.judge_gpus(SERVER, Options())
    assert verdict.status == "ok"
    assert verdict.finding.splitlines() == [
        f"GPU 0: Model, 30.0 of 80.0 GB, used by you (pid {os.getpid()})",
        "GPU 1: Model, 0.0 of 80.0 GB, free",
    ]


def test_exclusive_mode_is_shown_and_a_use_that_is_unknown_is_not():
    gpus = (Gpu(0, "GPU-a", "Model", 10**10, exclusive=True), Gpu(1, "b/1", "Other", 10**10, measured=False))
    assert machine.judge_gpus(dataclasses.replace(SERVER, gpus=gpus), Options()).finding.splitlines() == [
        "GPU 0: Model, 0.0 of 10.0 GB, free, in exclusive compute mode",
        "GPU 1: Other, 10.0 GB",
    ]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"torch_has_cuda": False}, "built without CUDA"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": "7"}}, "hides them all"),
        ({"torch_has_rocm": True, "environment": {"HIP_VISIBLE_DEVICES": "7"}}, "HIP_VISIBLE_DEVICES='7' hides"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": "0"}}, "Every visible GPU is in use"),
    ],
)
def test_gpus_that_cannot_be_had(change, finding):
    verdict = machine.judge_gpus(dataclasses.replace(SERVER, **change), Options())
    assert verdict.status == "warning" and finding in verdict.finding and verdict.fix
