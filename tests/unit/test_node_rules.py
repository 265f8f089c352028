"""How a batch job's commands read their launcher, find each other, and judge whether they fit together."""

import dataclasses
import os
import pickle
import sys

import pytest

from nbdist._errors import OptionError
from nbdist._launch import placement
from nbdist._launch.nodes import secret
from nbdist._launch.nodes.rendezvous import Reminder, Rendezvous
from nbdist._launch.nodes.roll import Misfit, Roll
from nbdist._launch.options import Options, ScriptLayout
from nbdist._protocol.hosts import Gpu, HostFacts, Services
from nbdist._protocol.nodes import BatchNode, Greeting, Hello, ScriptCommand
from nbdist._tools.run.arguments import parse, parse_for_wrap
from nbdist._tools.run.launch import read_launch
from nbdist._tools.run.programs import find_program
from nbdist._tools.run.rendezvous import read_rendezvous
from nbdist._tools.run.tasks import first_of_nodelist, read_task
from nbdist._version import VERSION

C10D = "--nnodes 4 --rdzv_backend c10d"
KUBEFLOW = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0.job", "PET_MASTER_PORT": "23"}


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("", {}, None),
        ("--nnodes 1:1 --rdzv-backend etcd --node-rank 3", {}, None),
        ("--nnodes 2", {}, ("127.0.0.1", 29500, "none", 2, 0, 600, None)),
        ("--nnodes=2:2 --node_rank=1 --master_addr=a --master_port=7", {}, ("a", 7, "none", 2, 1, 600, None)),
        ("--nnodes 2 -a a --rdzv-endpoint b:8 --rdzv-conf timeout=9", {}, ("b", 8, "none", 2, 0, 9, None)),
        ("", KUBEFLOW, ("job-0.job", 23, "none", 2, 1, 600, None)),
        ("--node-rank 0", KUBEFLOW, ("job-0.job", 23, "none", 2, 0, 600, None)),
        (f"{C10D} --rdzv_id 17 --rdzv_endpoint a --node-rank 9", {}, ("a", 29400, "17", 4, None, 600, None)),
        (f"{C10D} --rdzv-conf join_timeout=5,is_host=0", {}, ("localhost", 29400, "none", 4, None, 5, False)),
    ],
)
def test_the_rendezvous_is_read_as_by_torchrun(monkeypatch, words, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rendezvous = read_rendezvous(parse([*words.split(), "job.py"]))
    assert (rendezvous and dataclasses.astuple(rendezvous)[:7]) == expected


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--nnodes 2 --node-rank 2", "Count the nodes from 0"),
        ("--nnodes 2 --standalone", "for one node"),
        ("--nnodes 2 --master-port 0", "the same on every node"),
        ("--nnodes 2 --master-addr a;b", "name or address"),
        ("--nnodes 2 --rdzv-endpoint a", "needs a port"),
        ("--nnodes 2 --rdzv-backend etcd", "c10d"),
        (f"{C10D} --rdzv-conf store_type=file", "over TCP"),
        (f"{C10D} --rdzv-conf join_timeout", "such as"),
        (f"{C10D} --rdzv-conf join_timeout=soon", "seconds"),
        (f"{C10D} --rdzv-conf is_host=maybe", "true or false"),
        (f"{C10D} --rdzv-endpoint [::1]:5", "IPv4"),
    ],
)
def test_a_bad_rendezvous_says_what_to_write(words, advice):
    with pytest.raises(OptionError, match=advice):
        read_rendezvous(parse([*words.split(), "job.py"]))


def test_a_count_for_all_nodes_is_refused():
    with pytest.raises(OptionError, match="in place of -n"):
        read_launch(parse(["--nnodes", "2", "-n", "4", "job.py"]))


@pytest.mark.parametrize(
    ("host", "number", "is_host", "leads", "listens_on"),
    [
        ("localhost", 0, None, True, "127.0.0.1"),
        ("127.0.0.1", 1, None, False, "127.0.0.1"),
        ("127.0.0.1", None, None, True, "127.0.0.1"),
        ("127.0.0.1", None, False, False, "127.0.0.1"),
        ("192.0.2.1", None, None, False, "0.0.0.0"),
        ("192.0.2.1", 0, None, True, "0.0.0.0"),
    ],
)
def test_who_leads_and_where_it_listens(host, number, is_host, leads, listens_on):
    rendezvous = Rendezvous(host, 1, "job", 2, number, is_host=is_host)
    assert (rendezvous.may_lead(), rendezvous.address_to_listen_on) == (leads, listens_on)


TORCH = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
SRUN = {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n[07-08]"}
SRUN |= {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCH, ("a", 4, 3, 1, {})),
        (TORCH | SRUN, ("a", 4, 3, 1, {})),
        (TORCH | {"LOCAL_WORLD_SIZE": "4"}, ("127.0.0.1", 4, 3, 1, {})),
        (SRUN, ("n07", 2, 1, 0, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"})),
        (SRUN | {"MASTER_ADDR": "a"}, ("a", 2, 1, 0, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"})),
    ],
)
def test_a_wrapped_rank_is_read_from_its_launchers_variables(variables, expected):
    task = read_task(variables, None)
    rendezvous = task.rendezvous
    assert (rendezvous.host, rendezvous.size, rendezvous.number, task.local_rank, task.variables) == expected


def test_a_batch_script_is_no_task():
    assert read_task({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None).rendezvous is None


def test_wrapped_jobs_meet_at_ports_of_their_own():
    jobs = [TORCH, TORCH | {"MASTER_PORT": "29501"}, SRUN, SRUN | {"SLURM_STEP_ID": "1"}]
    assert len({read_task(variables, None).rendezvous.port for variables in jobs}) == len(jobs)
    assert read_task(TORCH | SRUN, None).rendezvous.port == read_task(TORCH, None).rendezvous.port
    assert read_task(TORCH, "17").rendezvous.port == 17


@pytest.mark.parametrize(
    ("nodelist", "first"), [("a", "a"), ("a,b", "a"), ("n[08-11,14],m", "n08"), ("r[2-3]n[1,5]", "r2n1")]
)
def test_the_first_of_slurms_nodes(nodelist, first):
    assert first_of_nodelist(nodelist) == first


def test_wrap_leaves_the_launchers_options_and_arguments_alone(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "2")
    given = parse_for_wrap(["--local_rank=1", "--timeout", "5", "-m", "train", "--timeout", "6"])
    assert (given.nnodes, given.timeout, given.module) == (None, 5, True)
    assert (given.script, given.arguments) == ("train", ["--local_rank=1", "--timeout", "6"])
    with pytest.raises(OptionError, match="nbdist wrap --help"):
        parse_for_wrap(["--max-restarts=2", "train.py"])


def hello(hostname, number, size=3, local_rank=None):
    return Hello(size, number, BatchNode(hostname, hostname, 1, "/", ScriptCommand("job.py"), local_rank))


def admit(roll, peer, said, version=VERSION):
    roll.admit(peer, Greeting(version, "job", said.node.hostname, "", pickle.dumps(said)))


@pytest.mark.parametrize(
    ("said", "version", "reason"),
    [
        (hello("c", 1), VERSION, "two nodes have the node rank 1: one on b, and one on c"),
        (hello("c", 0), VERSION, "two nodes have the node rank 0: one on a, and one on c"),
        (hello("c", 2, size=4), VERSION, "c expects 4 nodes, but a expects 3"),
        (hello("c", None), VERSION, "differ in --rdzv-backend"),
        (hello("c", 2, local_rank=0), VERSION, "one `nbdist wrap`"),
        (hello("c", 2), "0.0.1", f"c has nbdist 0.0.1, but a has {VERSION}"),
    ],
)
def test_a_node_that_does_not_fit_is_named(said, version, reason):
    roll = Roll(hello("a", 0))
    admit(roll, b"1", hello("b", 1))
    with pytest.raises(Misfit, match=reason):
        admit(roll, b"2", said, version)
    assert roll.describe() == "2 of 3 nodes have come: node 0 (a), node 1 (b). Missing: node 2"


def test_c10d_numbers_nodes_by_name_and_gives_a_replacement_the_free_rank():
    roll = Roll(hello("m", None))
    admit(roll, b"z", hello("z", None))
    assert roll.describe() == "2 of 3 nodes have come: m, z. Missing: 1 more"
    admit(roll, b"b", hello("b", None))
    assert list(map(roll.name, roll.number_all())) == ["node 0 (m)", "node 1 (b)", "node 2 (z)"]
    roll.remove(b"z")
    admit(roll, b"a", hello("a", None))
    assert list(map(roll.name, roll.number_all())) == ["node 0 (m)", "node 1 (b)", "node 2 (a)"]


def test_a_wait_is_logged_soon_and_then_ever_less_often():
    reminder = Reminder(0)
    due = [now for now in range(1000) if reminder.is_due("alone" if now < 200 else "two", now)]
    assert due == [5, 25, 105, 200, 220, 300, 600, 900]


@pytest.fixture
def secret_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("NBDIST_SECRET", raising=False)
    return tmp_path / "nbdist" / "secret"


def test_the_secret_is_made_once_and_kept_private(secret_file):
    assert secret.read_secret() == secret.read_secret() == secret_file.read_bytes()
    assert os.listdir(secret_file.parent) == ["secret"]
    secret_file.chmod(0o640)
    with pytest.raises(OptionError, match="not yours alone"):
        secret.read_secret()


def test_the_variable_comes_first_and_must_be_long(secret_file, monkeypatch):
    monkeypatch.setenv("NBDIST_SECRET", "sixteen letters!\n")
    assert (secret.read_secret(), secret_file.exists()) == (b"sixteen letters!", False)
    monkeypatch.setenv("NBDIST_SECRET", "")
    with pytest.raises(OptionError, match="could be guessed"):
        secret.read_secret()


def test_without_a_home_the_variable_is_named(secret_file):
    secret_file.parent.touch()
    with pytest.raises(OptionError, match="NBDIST_SECRET"):
        secret.read_secret()


def program(folder, head):
    (folder / "tool").write_text(head)
    (folder / "tool").chmod(0o755)
    return str(folder / "tool")


@pytest.mark.parametrize(
    ("head", "python"),
    [
        (f"#!{sys.executable}\n", None),
        ("#!/other/bin/python3.12 -u\n", "/other/bin/python3.12"),
        ("#!/usr/bin/env -S python3.99 -u\n", "python3.99"),
        ("#!/bin/sh\n'''exec' \"/a b/python\" \"$0\" \"$@\"\n' '''\n", "/a b/python"),
        ("#!/bin/sh\n'''exec' /long/python3 \"$0\" \"$@\"\n' '''\n", "/long/python3"),
    ],
)
def test_a_commands_own_interpreter_is_found(tmp_path, head, python):
    assert find_program(program(tmp_path, head)).python == python


@pytest.mark.parametrize("head", ["#!/bin/bash\npython train.py\n", "\x7fELF"])
def test_any_other_program_is_refused(tmp_path, head):
    with pytest.raises(OptionError, match="nbdist wrap"):
        find_program(program(tmp_path, head))


def test_wrapped_tasks_that_see_the_same_files_are_one_host_with_a_gpu_each():
    tasks = []
    surveys = []
    for rank, (machine, files) in enumerate([("a", "x"), ("b", "x"), ("a", "x"), ("b", "own container")]):
        node = BatchNode(machine, machine, 1, "/", ScriptCommand(""), rank // 2, {"OWN": "1"}, files, f"task {rank}")
        tasks.append(node)
        gpus = (Gpu(0, f"GPU-{machine}0"), Gpu(1, f"GPU-{machine}1"))
        surveys.append((HostFacts(machine, {}, 8, 1 << 40, gpus, torch_has_cuda=True), 1))
    options = Options(script_layout=ScriptLayout(1, nodes=tuple(tasks)))
    layout = placement.place(options, surveys)
    plans = placement.rank_plans(options, layout, Services("10.0.0.1", {"store": 7}), "run")
    plans = placement.as_neighbours(plans, options, ["/0", "/1", "/2", "/3"])
    assert "nccl" in layout.backend
    assert {plan.hosts for plan in plans} == {(0, 1, 0, 2)}
    expected = [("cuda:0", 0, ""), ("cuda:0", 0, ""), ("cuda:1", 1, "/0"), ("cuda:1", 0, "")]
    assert [(plan.device, plan.local_rank, plan.scratch) for plan in plans] == expected
    assert plans[2].environment.keys() == {"OWN", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}
