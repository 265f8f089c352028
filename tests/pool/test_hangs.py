import pytest

import nbdist
from support import faults
from support.faults import PRELUDE, assert_works, failure_of


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


@faults.every_fault
def test_fault(warm_pool, fault):
    faults.check_fault(warm_pool(3), fault)


def test_the_report_gives_operation_count_and_line_per_group_of_ranks(session):
    error = failure_of(
        session, "group = dist.new_group()\nfor _ in range(3 if rank < 2 else 2):\n    dist.barrier(group)"
    )
    assert isinstance(error, nbdist.HangError)
    waiting, finished = error.report.rows
    assert (waiting.ranks, waiting.waits_for, waiting.site.line) == ([0, 1], [2], 3)
    assert (waiting.site.source, waiting.activity) == ("dist.barrier(group)", "barrier #3")
    assert (finished.ranks, finished.activity) == ([2], "after barrier #2")
    assert error.report.pool[-1] == "All variables are intact."


def test_every_rank_that_failed_by_itself_is_blamed_whoever_came_first(session):
    error = failure_of(session, "time.sleep(rank)\nassert rank == 1\ndist.barrier()")
    assert (error.report.blame, len(error.report.causes)) == ([0, 2], 1)
    assert error.report.ranks[1].state == "waiting"


def test_a_rank_with_work_of_its_own_is_left_to_finish_it(session):
    failure_of(session, "assert rank != 0\ntime.sleep(2)\nsaved = True")
    assert session.pull("saved", [1, 2]) == [True, True]


def test_a_receive_from_any_source_is_missing_only_when_every_sender_is(session):
    error = failure_of(session, "dist.recv(ones(1)) if rank == 0 else time.sleep(rank)")
    assert (error.report.kind, error.report.blame) == ("missing", [1, 2])
    assert_works(session)


def test_an_oversized_message_harms_nobody(session):
    error = failure_of(session, "if rank == 0: dist.send(ones(8), 1)\nif rank == 1: dist.recv(ones(2), 0)")
    assert error.report.kind == "mismatch"
    assert_works(session)


def test_all_to_all_blames_the_rank_with_the_wrong_splits(session):
    cell = "n = 2 if rank == last else 1\ndist.all_to_all_single(ones(3), ones(3 * n), [1] * 3, [n] * 3)"
    error = failure_of(session, cell)
    assert (error.report.kind, error.report.blame) == ("mismatch", [2])


def test_a_caught_release_does_not_hide_the_hang(session):
    error = failure_of(session, "try:\n    if rank == 0: dist.barrier()\nexcept BaseException:\n    pass")
    assert error.report.kind == "missing"
    assert_works(session)


def test_a_rank_that_polls_is_released_when_its_peer_has_failed(session):
    cell = "assert rank != last\nwork = dist.barrier(async_op=True)\nwhile not work.is_completed(): time.sleep(0.01)"
    assert failure_of(session, cell).report.blame == [2]
    assert_works(session)


def test_a_rank_that_polls_is_released_when_its_peer_disagrees(session):
    cell = """
work = dist.all_reduce(torch.ones(8 + (rank == last)), async_op=True)
while not work.is_completed(): time.sleep(0.01)"""
    report = failure_of(session, cell).report
    assert (report.kind, report.blame) == ("mismatch", [2])
    assert_works(session)


def test_idle_library_threads_do_not_veto_a_verdict(session):
    session.run(
        "import tqdm\nbar = tqdm.tqdm(disable=False)\n"
        "loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))"
    )
    assert failure_of(session, "if rank == 0: dist.barrier()").report.kind == "missing"
    session.run("del loader")


@pytest.mark.parametrize(
    "call",
    [
        "thread = threading.Thread(target=dist.barrier); thread.start(); thread.join()",
        "concurrent.futures.ThreadPoolExecutor().submit(dist.barrier).result()",
        "torch.futures.wait_all([dist.barrier(async_op=True).get_future()])",
    ],
)
def test_a_wait_through_a_thread_or_a_future_is_seen(session, call):
    report = failure_of(session, f"import concurrent.futures, threading\nif rank == 0: {call}").report
    assert (report.kind, report.blame) == ("missing", [1, 2])


def test_of_two_ranks_that_disagree_at_the_same_moment_one_always_notices(session, tmp_path):
    session.push(path=tmp_path / "ledger")
    cell = """
from nbdist._guard.ledgers.shared_memory import SharedMemoryLedger
from nbdist._process.shared_words import shared_words
from nbdist._guard.channels import Channel
channel = Channel('raced', (0, 1), None, 0)
reached = shared_words(path.with_name('reached'), 2)
ledger, agreed, end = SharedMemoryLedger(path, rank, 2, None), [], time.monotonic() + 1
for seq in range(1, 5001):
    agreed.append(ledger.agree(channel, seq, rank * (seq % 2)))
    reached[rank] = seq
    while reached[1 - rank] < seq:  # in step, so that they race for the next
        if time.monotonic() > end: time.sleep(0)"""
    session.run(cell, ranks=[0, 1])
    both = [first and second for first, second in zip(*session.pull("agreed", [0, 1]), strict=True)]
    assert both == [False, True] * 2500


def test_the_profiler_still_sees_an_all_reduce(session):
    cell = "with torch.autograd.profiler.profile() as p: dist.all_reduce(ones(1))\n"
    assert "c10d::allreduce_" in session.run(cell + "[event.name for event in p.function_events]").results[0]


def test_compiled_code_is_seen(session):
    session.run(
        "import torch.distributed._functional_collectives as fc\n"
        "f = torch.compile(lambda x: fc.all_reduce(x * 2, 'sum', dist.group.WORLD) + 1, backend='aot_eager')\n"
        "assert f(ones(1)).item() == 7"
    )
    assert failure_of(session, "if rank == 0: f(ones(1))").report.blame == [1, 2]
    session.run("assert f(ones(1) * 2).item() == 13")


@pytest.mark.parametrize(
    "call",
    [
        "dist.broadcast(t[:, 0], 0)",
        "dist.all_reduce(t[:, ::2])",
        "dist.reduce(t[:, 1], 0)",
        "dist.scatter(t[:, 0], [ones(3)] * 3 if rank == 0 else None)",
        "dist.all_to_all_single(t[:, 0], ones(3))",
    ],
)
def test_gloo_is_never_given_a_tensor_that_it_would_scramble(session, call):
    error = failure_of(session, f"t = torch.arange(12.0).view(3, 4) + rank\nbefore = t.clone()\n{call}")
    assert "not contiguous" in str(error)
    session.run("assert torch.equal(t, before)")
    assert_works(session)


def test_a_transposed_tensor_is_refused_only_beside_a_contiguous_one(session):
    session.run("t = (torch.arange(4.0).view(2, 2) * (rank == 0)).t()\ndist.broadcast(t, 0)\nassert t[0, 1] == 2")
    assert "contiguous" in str(failure_of(session, "dist.broadcast(t if rank else t.contiguous(), 0)"))


def test_sigkill_is_not_called_out_of_memory_without_evidence(session):
    assert "memory" not in str(failure_of(session, "if rank == 1: os.kill(os.getpid(), 9)"))


def test_without_the_guard_errors_and_time_outs_still_heal(capsys):
    with nbdist.start(2, guard=False, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        assert "The guard is off" in capsys.readouterr().out
        session.run(PRELUDE)
        assert failure_of(session, "assert rank == 0\ndist.barrier()").report.blame == [1]
        assert_works(session)
        assert failure_of(session, "if rank == 0: dist.barrier()", timeout=2).report.kind == "timeout"
        assert_works(session)
