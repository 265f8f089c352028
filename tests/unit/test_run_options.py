"""The command line of `nbdist run`, and how its report is worded."""

import signal

import pytest

from nbdist._cli import main
from nbdist._protocol.report import Cause, Report
from nbdist._tools.run.arguments import parse
from nbdist._tools.run.launch import read_launch
from nbdist._tools.run.wording import for_a_job


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    (tmp_path / "job.py").touch()
    monkeypatch.chdir(tmp_path)


def launch(words):
    return read_launch(parse(words.split()))


@pytest.mark.parametrize(
    ("words", "variables", "per_host"),
    [
        ("job.py", {}, 1),
        ("--nproc-per-node 4 job.py", {}, 4),
        ("--standalone --nnodes 1 --nproc_per_node=4 job.py", {}, 4),
        ("job.py", {"PET_NPROC_PER_NODE": "3"}, 3),
        ("--nproc-per-node 2 job.py", {"PET_NPROC_PER_NODE": "3"}, 2),
        ("job.py --nproc-per-node 4", {}, 1),
        ("-n 4 job.py", {}, None),
    ],
)
def test_ranks_are_counted_as_by_torchrun(monkeypatch, words, variables, per_host):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launch(words).options.script_layout.per_host == per_host


@pytest.mark.parametrize(
    ("tee", "streams"),
    [("0", set()), ("2", {(0, "stderr"), (1, "stderr")}), ("1:3", {(1, "stdout"), (1, "stderr")})],
)
def test_streams_are_chosen_for_all_ranks_or_for_each(tee, streams):
    logs = launch(f"--tee {tee} job.py").logs
    assert {(rank, name) for rank in (0, 1) for name in ("stdout", "stderr") if logs.tee.has(rank, name)} == streams
    assert logs.is_plain == (not streams)


def test_lists_are_split_at_single_commas():
    job = launch(
        "--signals-to-handle SIGTERM,SIGUSR1 --duplicate-stdout-filters a,,b,c --local-ranks-filter 0,2 job.py"
    )
    assert job.ending_signals == {signal.SIGTERM, signal.SIGUSR1}
    assert (job.logs.filters["stdout"], job.logs.shown) == ([b"a,b", b"c"], {0, 2})


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--nnodes 1:4 job.py", "fixed size"),
        ("--node_rank=1 job.py", "--nnodes 1"),
        ("--node_rank=1 --hosts a,b job.py", "one command"),
        ("--nnodes 3 --hosts localhost job.py", "the job has 1"),
        ("--no_python job.py", "leave --no-python out"),
        ("--numa-binding node job.py", "numactl"),
        ("--nproc-per-node many job.py", "a number"),
        ("--nproc-per-node 0 job.py", "from 1"),
        ("-n 2 --nproc-per-node 2 job.py", "give one"),
        ("--tee 4 job.py", "3 for both"),
        ("--signals-to-handle SIGNONE job.py", "SIGTERM"),
        ("--report report.txt job.py", ".json or .html"),
        ("--report nowhere/report.json job.py", "a folder that exists"),
        ("--typo job.py", "--help"),
        ("-m job.py", "Leave -m out"),
        ("job", "add -m"),
        ("--standalone", "name a script"),
    ],
)
def test_a_bad_command_says_what_to_write(capsys, words, advice):
    assert main(["run", *words.split()]) == 2
    assert advice in capsys.readouterr().err


HANG = Report(
    "missing", [1], "rank 1 has finished the cell.", advice=["Call it. Or use %%distributed."], pool=["Intact."]
)


@pytest.mark.parametrize(
    ("kept_as", "advice", "commands"),
    [(None, ["Call it."], []), ("job", HANG.advice, ["%dist_attach job", "%dist_debug"])],
)
def test_a_jobs_report_speaks_of_magics_only_if_its_ranks_stay(kept_as, advice, commands):
    report = for_a_job(HANG, kept_as)
    assert (report.summary, report.advice, report.commands) == ("rank 1 has finished the script.", advice, commands)
    assert "Intact." not in report.pool


def test_an_errors_own_message_is_not_reworded():
    error = Report("error", [0], "rank 0 raised KeyError: the cell", causes=[Cause([0], "KeyError: the cell")])
    assert for_a_job(error, None).summary == error.summary
