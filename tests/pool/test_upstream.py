"""Whatever passes under torchrun, of torch's and accelerate's own tests, passes on a pool: see docs/reliability.md."""

import collections
import os
from pathlib import Path

import pytest

import nbdist
from support import PATIENCE
from support.faults import failure_of
from support.upstream import suites

EVERYTHING = bool(os.environ.get("NBDIST_WHOLE_SUITES"))
pytestmark = pytest.mark.timeout(3600 if EVERYTHING else 600)

SET_UP = f"import sys; sys.path.insert(0, {str(Path(suites.__file__).parent)!r}); import suites"
ON_PURPOSE = {f"test_barrier_timeout_{group}": "finished the cell" for group in ("global", "group", "full_group")}
"""The tests that fail here, each with words of its report. docs/migrating.md gives the reasons."""
ONE_IN = 3
"""The share of torch's tests that runs by default."""
SCRIPTS = ["test_ops", "test_sync", "test_script"]
"""These are known to pass under torchrun."""
MORE_SCRIPTS = ["test_cli", "test_distributed_data_loop", "test_ddp_comm_hook", "test_merge_weights", "test_notebook"]


def prepare(session, healed):
    session.run(SET_UP, timeout=PATIENCE)
    if healed:
        assert "rebuilt" in str(failure_of(session, "assert rank\ndist.barrier()"))


def outcome_of(session, name, folder):
    try:
        session.run(f"outcome = suites.run({name!r}, {str(folder / name)!r})", timeout=suites.SECONDS)
    except nbdist.DistributedError as error:
        return str(error)
    return suites.worst(session.pull("outcome"))


def passing_under_torchrun(folder, names, size):
    outcomes = suites.outcomes_under_torchrun(folder / "torchrun", names, size)
    counts = collections.Counter(each if each in ("passed", "skipped") else "failed" for each in outcomes.values())
    print(f"\nUnder torchrun, on {size} ranks: {dict(counts)}")
    return [name for name in names if outcomes[name] == "passed"]


def start(size):
    return nbdist.start(size, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("size", [4, 8] if EVERYTHING else [4])  # some tests need exactly four ranks, and some eight
def test_torchs_suite(tmp_path, size):
    with start(size) as session:
        prepare(session, healed=False)
        session.run("names = suites.torch_tests()", timeout=PATIENCE * 4)
        names = passing_under_torchrun(tmp_path, session.pull("names")[0][:: 1 if EVERYTHING else ONE_IN], size)
        assert len(names) > 20
        for healed in (False, True):
            prepare(session, healed)
            failures = {}
            # Those that end in a heal come last, so that the first round of the others has the original groups.
            for name in sorted(names, key=lambda name: name in ON_PURPOSE or "monitored_barrier" in name):
                if (outcome := outcome_of(session, name, tmp_path / f"healed={healed}")) != "passed":
                    failures[name] = outcome
                session.run("dist.destroy_process_group()", timeout=PATIENCE)
            print(f"On a pool, healed={healed}: {len(names) - len(failures)} passed; failed: {list(failures)}")
            expected = {name: words for name, words in ON_PURPOSE.items() if name in names}
            assert failures.keys() == expected.keys(), "\n\n".join(f"{k}: {v}" for k, v in failures.items())
            assert all(words in failures[name] for name, words in expected.items())


def test_accelerates_scripts(tmp_path):
    names = [f"{suites.SCRIPTS}.{name}" for name in SCRIPTS]
    if EVERYTHING:
        passing = passing_under_torchrun(tmp_path, names + [f"{suites.SCRIPTS}.{name}" for name in MORE_SCRIPTS], 2)
        assert passing[: len(names)] == names
        names = passing
    with start(2) as session:
        for healed in (False, True) if EVERYTHING else (True,):
            for name in names:
                prepare(session, healed)
                assert outcome_of(session, name, tmp_path / f"healed={healed}") == "passed", name
                session.restart()  # accelerate's state is global
