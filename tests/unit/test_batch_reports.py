"""What a batch job's log and report say of waits, signals and time-outs, and when a job's entry is stale."""

from dataclasses import replace

from nbdist._diagnosis import explain, judge, stalls
from nbdist._launch.slurm_jobs import EnclosingJob, enclosing_job, ended_according_to
from nbdist._protocol.facts import Failure
from nbdist._protocol.hosts import KILLED_BY_NBDIST
from nbdist._protocol.report_text import report_text
from nbdist._tools.run.long_waits import LongWaits
from nbdist._tools.run.wording import for_a_job
from support import table
from support.evidence import busy, collective, dead, failed, finished, line, waiting

SUM = collective(size=3, site=line(9, "all_reduce(x)"))
STALL = [waiting(0, SUM), busy(1, stack=(line(4, "read()"),)), waiting(2, SUM)]
GLOO_TIME_OUT = "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation to complete"
CUT_OFF = Failure("RuntimeError", "Connection closed by peer", induced="peer")


def report_of(views, seconds=0.0):
    return explain(judge(views), views, seconds)


def log_of(waits):
    """Each wait is a start, a length and a line. Returns the seconds with an entry, and the lengths told at ends."""
    log = LongWaits()
    entries = []
    ends = []
    for now in range(waits[-1][0] + waits[-1][1] + 2):
        views = [busy(0), busy(1)]
        for start, length, number in waits:
            if start <= now < start + length:
                views[0] = waiting(0, collective(seq=start + 1, waited=now - start, site=line(number)))
        board = report_of(views, now)
        ends += filter(None, [log.note_end(board)])
        if log.is_due(board):
            entries.append(now)
    return entries, ends


@table(
    ("waits", "entries", "ends"),
    {
        "short": ([(0, 9, 1)], [], []),
        "long": ([(0, 100, 1)], [10, 20, 40, 80], [100]),
        "short ones do not add up": ([(0, 8, 1), (8, 8, 1), (16, 8, 1)], [], []),
        "each epoch's evaluation": ([(0, 15, 1), (20, 15, 1), (40, 15, 1)], [10], [15]),
        "longer than ever": ([(0, 15, 1), (20, 25, 1)], [10, 40], [15, 25]),
        "another place": ([(0, 15, 1), (20, 15, 2)], [10, 30], [15, 15]),
    },
)
def test_a_wait_is_logged_at_growing_intervals(waits, entries, ends):
    assert log_of(waits) == (entries, ends)


def test_a_signal_s_report_has_every_place_and_names_the_stalled_rank_s_node():
    views = [replace(view, host=f"gpu{view.rank}") for view in STALL]
    report = for_a_job(stalls.at_a_signal("SIGTERM", views, 60), None)
    assert report.summary == "SIGTERM ended the job after 60 s, while ranks 0, 2 waited for rank 1."
    assert (report.blame, report.advice) == ([1], ["Rank 1 is on gpu1."])
    assert "all_reduce(x)" in report_text(report) and "read()" in report_text(report)
    assert stalls.at_a_signal("SIGTERM", [busy(0), busy(1)], 60).blame == []
    assert stalls.at_a_signal("SIGTERM", [], 0).summary == "SIGTERM ended the job."


@table(
    ("end", "is_overdue", "said"),
    {
        "no handler": (dead(0, "was killed by SIGINT"), False, ""),
        "a handler that exits": (failed(0, Failure("SystemExit", "1")), False, ""),
        "a peer has gone": (failed(0, CUT_OFF), False, ""),
        "a handler that fails": (failed(0, "disk full"), False, "Rank 0: RuntimeError: disk full"),
        "somebody else's SIGKILL": (dead(0), True, "Rank 0: was killed by SIGKILL"),
        "too slow": (dead(0, KILLED_BY_NBDIST), True, "Rank 0 was still running 30 s after the SIGINT, so nbdist"),
        "impatience": (dead(0, KILLED_BY_NBDIST), False, "nbdist sent SIGKILL to rank 0 at the second Ctrl-C"),
    },
)
def test_only_what_went_wrong_after_a_signal_is_added(end, is_overdue, said):
    before = stalls.at_a_signal("SIGINT", STALL, 60)
    after = stalls.after_a_signal(before, "SIGINT", [end, finished(1), finished(2)], 30, is_overdue)
    assert (after.rows, after.blame) == (before.rows, [1])
    assert said in report_text(after) if said else after == before


@table(
    ("now", "earlier", "kind", "blame"),
    {
        "gloo": ([failed(0, GLOO_TIME_OUT), busy(1), failed(2, CUT_OFF)], STALL, "timeout", [1]),
        "nccl": ([failed(0, "sum ran into its group's time-out of 9 s"), busy(1), busy(2)], STALL, "timeout", [1]),
        "another error too": ([failed(0, GLOO_TIME_OUT), failed(1), busy(2)], STALL, "error", [0, 1]),
        "a download's time-out": ([busy(0), failed(1, "Operation timed out"), busy(2)], STALL, "error", [1]),
        "no wait was seen": ([failed(0, GLOO_TIME_OUT), busy(1)], [busy(0), busy(1)], "error", [0]),
    },
)
def test_a_time_out_is_blamed_on_the_rank_that_was_seen_to_stall(now, earlier, kind, blame):
    report = stalls.blaming_the_stalled(report_of(now), now, earlier)
    assert (report.kind, report.blame) == (kind, blame)


def test_a_rank_does_not_wait_for_a_dead_one_in_an_operation_that_it_has_left():
    done = collective("init_process_group", waiter=None)
    report = report_of([busy(0, recent=(done,), posted={"world": 1}, stack=(line(7, "save()"),)), dead(1)])
    assert (report.casualties, report.rows[0].state, report.rows[0].site.source) == ("", "running", "save()")


@table(
    ("cluster", "queue", "has_ended"),
    {
        "running": ("lab", "7 0 RUNNING\n", False),
        "its handlers are at work": ("lab", "7 0 COMPLETING\n", False),
        "gone": ("lab", "8 0 RUNNING\n", True),
        "requeued": ("lab", "7 1 PENDING\n", True),
        "running again": ("lab", "7 1 RUNNING\n", True),
        "another cluster's queue": ("other", "", False),
        "a site's own format": ("lab", "JOBID PARTITION NAME USER\n", False),
    },
)
def test_a_slurm_job_has_ended_only_if_its_own_cluster_says_so(cluster, queue, has_ended):
    job = EnclosingJob("7", "lab")
    assert (job in ended_according_to(f"AuthType = munge\nClusterName    = {cluster}\n", queue, [job])) == has_ended


def test_the_shell_of_salloc_is_in_no_job():
    variables = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "lab", "SLURM_RESTART_COUNT": "2"}
    assert enclosing_job(variables) is None
    assert enclosing_job({**variables, "SLURMD_NODENAME": "gpu1"}) == EnclosingJob("7", "lab", 2)
