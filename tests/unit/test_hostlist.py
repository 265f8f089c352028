"""--hosts, --hostfile and the options that go with them."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist import OptionError
from nbdist._launch.hostlist import HostSpec
from nbdist._launch.options import Options
from nbdist._launch.slurm import node_groups

SEEDED = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def hosts_of(**options):
    return [(host.name, host.count) for host in Options(**options).host_list]


@pytest.mark.parametrize(
    "content",
    [
        b"gpu1 slots=4\nme@gpu-2.lab slots=2\ngpu3\n",
        b"gpu1:4\nme@gpu-2.lab:2\ngpu3",
        b"\xef\xbb\xbf# nodes\r\n\r\ngpu1\tslots=4  # big\r\n  me@gpu-2.lab : 2\r\ngpu3 \r\n\r\n",
        b"gpu1 slots = 4 max_slots=8\rme@gpu-2.lab max-slots=2\rgpu3\r",
        b"# caf\xe9\ngpu1 4\nme@gpu-2.lab\nme@gpu-2.lab\ngpu3\n",
        "gpu1\u00a0SLOTS=4\r\nme@gpu-2.lab:2\r\ngpu3\r\n".encode("utf-16"),
    ],
)
def test_host_files_as_people_save_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts_of(hostfile=tmp_path / "hosts") == [("gpu1", 4), ("me@gpu-2.lab", 2), ("gpu3", None)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\n\nb slots=four", "line 3: 'four' is no number of ranks for b"),
        ("a slots=0", "'0' is no number"),
        ("a slot=4", "unknown setting 'slot'"),
        ("a:2 slots=4", "two counts"),
        ("a:2\na:2", "line 2: a is listed twice"),
        ("a b c", "cannot read 'a b c'"),
        ("-oProxyCommand=x", "is no host name"),
        ("# nothing\n", "names no host"),
        ("a:1000\nb:1000", "cannot start 2000 ranks"),
    ],
)
def test_a_bad_host_file_is_refused_with_its_line(tmp_path, content, words):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(OptionError, match=re.escape(words)):
        Options(hostfile=tmp_path / "hosts")


def test_a_host_file_in_another_encoding_is_refused_with_the_fix(tmp_path):
    (tmp_path / "hosts").write_bytes("gpu1\ngpu2\u00a0slots=2\n".encode("latin-1"))
    with pytest.raises(OptionError, match=r"line 2: this is neither UTF-8 nor UTF-16 text\. Save"):
        Options(hostfile=tmp_path / "hosts")


@SEEDED
@given(st.text("ab1-_.@:, \n\t=$`;'\"%/\\é\0", max_size=8))
def test_a_name_can_never_become_an_option_or_a_command(text):
    try:
        names = [name for name, _ in hosts_of(hosts=text)]
    except OptionError as error:
        assert "\n" not in str(error)
    else:
        assert names and all(set(name) <= set("ab1-_.@") and "@-" not in f"@{name}" for name in names)


def test_the_python_api_takes_text_lists_and_mappings():
    assert Options(hosts="a:2, b:1,") == Options(hosts=["a:2", "b:1"]) == Options(hosts={"a": 2, "b": 1})
    assert Options(hosts="a:2,b:1") != Options(hosts="b:1,a:2")


def test_n_is_spread_over_the_hosts_without_a_count():
    assert hosts_of(hosts="a,b:1,c", num_processes=6) == [("a", 3), ("b", 1), ("c", 2)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hosts": "a:2,b:2", "num_processes": 3}, "-n asks for 3 ranks, but the hosts' counts add up to 4"),
        ({"hosts": "a,b", "num_processes": 1}, "give at least 2"),
        ({"hosts": "a", "slurm": True}, "only one of"),
        ({"hostfile": "/no/such/file"}, "cannot read the host file /no/such/file: No such file"),
        ({"ssh_config": "/no/such/file"}, "no ssh configuration"),
        ({"hosts": "a", "python": ["b=/bin/python"]}, "names b, which is not among the hosts"),
        ({"srun": "--container /x"}, "needs --slurm"),
        ({"slurm": True, "srun": "touch x"}, "and no command"),
        ({"slurm": True, "srun": "--network job_vni --pty"}, "cannot take --pty"),
        ({"hosts": "a", "coordinator": "a"}, "use notebook or first-host"),
        ({"slurm": True, "coordinator": "first-host"}, "needs --hosts or --hostfile"),
        ({"hosts": "a,localhost", "coordinator": "first-host"}, "can only be the first"),
        ({"slurm": "touch x"}, "one plain salloc job"),
        ({"slurm": "-J 'open"}, "no closing quotation"),
    ],
)
def test_options_that_contradict_each_other(options, words):
    with pytest.raises(OptionError, match=re.escape(words)):
        Options(**options)


@pytest.mark.parametrize(
    ("options", "at_once", "if_need_be"),
    [
        ({"hosts": "a,b"}, False, True),
        ({"hosts": "a,b", "master_addr": "10.0.0.1"}, False, False),
        ({"hosts": "a,b", "coordinator": "first-host"}, True, False),
        ({"hosts": "a,b", "keep": "x"}, True, True),
        ({"hosts": "a,b", "keep": "x", "coordinator": "notebook"}, False, False),
        ({"hosts": "a,localhost", "keep": "x"}, False, False),
        ({"hosts": "localhost,a", "coordinator": "first-host"}, False, False),
        ({"slurm": True, "keep": "x"}, False, False),
    ],
)
def test_when_the_coordinator_runs_on_the_first_host(options, at_once, if_need_be):
    options = Options(**options)
    assert (options.starts_on_first_host, options.may_move_to_first_host) == (at_once, if_need_be)


def test_each_host_can_have_its_own_python():
    options = Options(hosts="a,b", python=["/all/x=1/python", "b=~/env/python"])
    assert [options.python_for(host) for host in "ab"] == ["/all/x=1/python", "~/env/python"]


def test_only_plain_names_of_this_machine_do_without_ssh():
    names = ("localhost", "127.0.0.2", "other@localhost", "10.0.0.1", "localhost2")
    assert [HostSpec(name).is_local for name in names] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("", 0),
        ("gpu:2(IDX:0-1)", 2),
        ("gpu:a100:4(IDX:0-3)", 4),
        ("gpu:3090:1(IDX:0),gpu:1g.5gb:2(IDX:1-2),nic:1(IDX:0)", 3),
        ("gpu(CNT:8)", 8),
        ("gpumem:16(IDX:0),shard:4(0/4)", 0),
    ],
)
def test_the_gpus_of_slurm_nodes(gres, gpus):
    description = f"   NumNodes=2 NumCPUs=8\n     Nodes=n[1-2,5] CPU_IDs=0-3 Mem=0 GRES={gres}\n   MinCPUsNode=1\n"
    assert node_groups(description) == [("n[1-2,5]", gpus)]
