"""The coordinator's state machine, without processes: whatever happens, and in whatever order."""

import contextlib
import math
import random

import pytest

from nbdist._coordinator import eventlog
from nbdist._coordinator.core import ClientLeft
from nbdist._errors import OptionError
from nbdist._launch.options import Options
from nbdist._protocol import clients, hosts
from nbdist._protocol.requests import Code
from nbdist._protocol.state import State
from support import share_of
from support.world import World

CELLS = {
    "sum": "ok",
    "pass": "ok",
    "pass sum": "missing",
    "raise sum": "error",
    "spin": "timeout",
    "spin sum": "timeout",
}
FAULTS = ("death", "stop button", "signal", "controller", "coordinator", "host", "outage")


def started(chance, size=3, **options):
    world = World(chance, Options(size, **options))
    assert world.finish(world.submit(clients.Start())).error is None
    return world


def submit(world, words, timeout=None, client="a", ranks=None):
    label = f"cell {world.chance.random()}"
    return world.submit(clients.Run(Code(words, label), tuple(ranks or range(len(world.ranks))), timeout), client)


def cause(world, fault, job):
    """At some point of the job that has just been submitted, most often an early one."""
    chance, rank = world.chance, world.chance.choice(list(world.ranks.values()))

    def signal():
        world.pause(rank, True)
        world.later(chance.uniform(0, 20), lambda: world.pause(rank, False))

    actions = {
        "death": lambda: world.kill(rank),
        "stop button": lambda: world.say(clients.Stop(job)),
        "signal": signal,
        "controller": world.kill_controller,
        "coordinator": world.kill_coordinator,
        "host": lambda: rank.host != world.pool.hosts[0].id and world.kill_host(rank.host),
        "outage": lambda: (
            rank.host != world.pool.hosts[0].id and world.cut_off.update({rank.host: world.now + chance.uniform(0, 20)})
        ),
    }
    world.later(math.exp(chance.uniform(math.log(0.0005), math.log(3))), actions[fault])


def check_invariants(world):
    assert not any("Please report it" in line for line in world.log), world.log[-1]
    healing = False
    for line in world.log:
        assert not (healing and line == "healing begins"), "two healings at once"
        healing = line == "healing begins" or (healing and not line.startswith(("healing ends", "(killed)")))
    assert all(len(set(rank.cells_run)) == len(rank.cells_run) for rank in world.every_rank), "a cell ran twice"
    for member in world.pool.members:
        rank = world.ranks[member.rank]
        assert member.state is not State.RUNNING or rank.alive, f"rank {rank.number} has gone, and counts as running"


def comes_back(world):
    """Once nothing more goes wrong, the user needs no more than the reports advise."""
    world.loss = 0
    for _ in range(4):
        if world.finish(submit(world, "sum", 60)).error is None:
            return True
        if world.pool.lost_hosts:
            world.finish(world.submit(clients.Restart(None)))
        elif busy := [member.rank for member in world.pool.unavailable]:
            world.finish(world.submit(clients.Restart(tuple(busy))))
    return False


@pytest.mark.parametrize("block", range(4))
def test_every_job_reaches_a_verdict_and_the_pool_comes_back(block):
    for seed in range(100 * block, 100 * block + share_of(100)):
        chance = random.Random(seed)
        where = {"hosts": "one,two"} if chance.random() < 0.5 else {}
        world = started(chance, chance.randint(2, 5), frozen_timeout=5, start_timeout=20, **where)
        world.loss = chance.choice((0, 0, 0.02, 0.1))
        with naming(seed, world):
            for _ in range(3):
                words = chance.choice([*CELLS, "restart"])
                is_restart = words == "restart"
                job = (
                    world.submit(clients.Restart((0,)))
                    if is_restart
                    else submit(world, words, 2 if "spin" in words else None)
                )
                for fault in chance.choices(FAULTS, k=chance.randint(0, 3)):
                    cause(world, fault, job)
                world.finish(job)
            world.run_until(bool, 30)
            check_invariants(world)
            assert comes_back(world)
            check_invariants(world)


@pytest.mark.parametrize("faults", [("controller", "coordinator"), FAULTS], ids=["of services", "of any kind"])
def test_cells_run_in_a_pause_or_beside_a_cell_and_only_its_own_faults_end_it(faults):
    for seed in range(share_of(60)):
        chance = random.Random(seed)
        world = started(chance, 4, frozen_timeout=5, start_timeout=20)
        world.loss = chance.choice((0, 0, 0.02))
        with naming(seed, world):
            own = range(chance.choice((2, 4)))
            long = submit(world, "spin", ranks=own)
            world.run_until(lambda: all(world.ranks[rank].doing for rank in own), 30)  # noqa: B023
            for _ in range(5):
                words, ranks = chance.choice([*CELLS, "raise"]), chance.choice((None, (2, 3)))
                request = chance.choice((clients.Pause(), clients.Resume(), None, None))
                job = world.submit(request) if request else submit(world, words, 2, ranks=ranks)
                for fault in chance.choices(faults, k=chance.randint(0, 2)):
                    cause(world, fault, job)
                world.finish(job)
            world.run_until(bool, 30)
            assert faults is FAULTS or long not in world.finished, world.finished[long].report.summary
            assert world.pool.jobs or long in world.finished
            world.say(clients.Stop(long))
            world.finish(long)
            assert comes_back(world) and not any(rank.is_paused for rank in world.ranks.values())
            check_invariants(world)


@contextlib.contextmanager
def naming(seed, world):
    try:
        yield
    except AssertionError as error:
        raise AssertionError("\n".join([f"seed {seed}: {error}", *world.log[-40:]])) from error


@pytest.mark.parametrize("loss", [0, 0.02])
def test_dead_services_and_lost_and_late_messages_change_no_verdict_and_cost_no_rank(loss):
    for seed in range(share_of(60)):
        world = started(random.Random(seed), start_timeout=20)
        world.loss = loss
        with naming(seed, world):
            for words in world.chance.choices(list(CELLS), k=4):
                job = submit(world, words, 2 if "spin" in words else None)
                for fault in world.chance.choices(("controller", "coordinator"), k=world.chance.randint(0, 2)):
                    cause(world, fault, job)
                report = world.finish(job).report
                assert (report.kind, len(world.every_rank)) == (CELLS[words], 3)
                assert report.blame == [0] or report.kind in ("ok", "timeout")
                assert report.is_fault or len({rank.cells_run[-1] for rank in world.every_rank}) == 1
                if loss:  # a late message may keep a rank busy for a while
                    world.run_until(bool, 10)
            check_invariants(world)


@pytest.mark.parametrize(
    ("words", "fault"), [("pass sum", "coordinator"), ("spin sum", "death"), ("spin", "stop button")]
)
def test_1024_ranks(words, fault):
    world = started(random.Random(0), 1024, hosts="one,two,three,four")
    job = submit(world, words, 30)
    world.run_until(lambda: all(rank.cell for rank in world.ranks.values()), 10)
    cause(world, fault, job)
    assert world.finish(job).report.kind == {"coordinator": "missing", "death": "died"}.get(fault, "interrupted")
    check_invariants(world)
    assert world.finish(submit(world, "sum")).error is None


@pytest.mark.parametrize("fault", ["death", "stop button", "host", "outage"])
def test_a_start_ends_whatever_happens(fault):
    outcomes = set()
    for seed in range(30):
        world = World(random.Random(seed), Options(4, hosts="one,two", start_timeout=10))
        job = world.submit(clients.Start())
        world.run_until(lambda: world.ranks, 10)  # noqa: B023
        cause(world, fault, job)
        outcomes.add(type(world.finish(job, 20).error).__name__)
    assert (
        "NoneType" in outcomes and len(outcomes) == 2 and outcomes < {"NoneType", "StartupError", "KeyboardInterrupt"}
    )


def test_the_same_events_give_the_same_commands():
    def story():
        world = started(random.Random(1), hosts="one,two")
        cause(world, "death", job := submit(world, "spin sum", 5))
        return world.finish(job), world.log, world.now

    (first, *rest), (second, *same) = story(), story()
    assert first.report == second.report and rest == same


def test_one_client_runs_at_a_time_and_the_others_are_told_who():
    world = started(random.Random(0))
    world.say(clients.Hello("b", "b.ipynb"), "b")
    job = submit(world, "spin")
    assert "for a.ipynb" in str(world.finish(submit(world, "pass", client="b")).error)
    world.say(clients.Stop(job), "b")
    assert world.finish(job).report.kind == "interrupted"
    assert world.finish(submit(world, "sum", client="b")).error is None


def test_an_unknown_request_is_an_error_for_its_client_and_the_pool_goes_on():
    world = started(random.Random(0))
    error = world.finish(world.submit(hosts.Measure())).error
    assert isinstance(error, OptionError) and "does not know the request Measure" in str(error)
    assert world.finish(submit(world, "sum")).error is None


def test_a_start_fails_with_the_reason_if_a_supervisor_refuses_a_command():
    world = World(random.Random(0), Options(2))
    world._on_command = lambda host, command: world._tell(host, hosts.CommandRefused("the reason"))
    report = world.finish(world.submit(clients.Start())).report
    assert (report.kind, report.advice) == ("startup", ["the reason."])


def test_a_kept_pool_ends_twelve_hours_after_its_last_client_and_cell():
    world, hour = started(random.Random(0), keep="name"), 3600

    def has_ended_after(hours):
        world.now += hours * hour
        return world.run_until(lambda: world.has_exited, 5)

    assert not has_ended_after(24)
    job = submit(world, "spin")
    world._inbox.append(ClientLeft("a"))
    world.run_until(bool, 1)
    assert not has_ended_after(24)
    world.say(clients.Stop(job))
    world.finish(job)
    assert not has_ended_after(11.9) and has_ended_after(0.1)
    assert "after 12 hours without a client or a cell" in world.log[-1]


def test_a_flood_pushes_no_report_out_of_the_log_and_the_gap_is_named():
    log = eventlog.EventLog(0)

    def add(id, body, size=100):
        log.add(event := log.stamp(clients.Event(id, body)), size)
        return event

    seen, report = add("first", hosts.Text(0, "stdout", "seen")), add("first", clients.Finished())
    log.mark_seen({"first": seen.number})
    assert log.unseen() == [report]
    flood = [add("second", hosts.Text(0, "stdout", "x"), eventlog.MAX_OUTPUT_BYTES // 10) for _ in range(100)]
    first, gap, *kept = log.unseen()
    assert (first, kept) == (report, flood[-10:]) and "no longer kept" in gap.body.text
    for number in range(2 * eventlog.MAX_MARKS):
        add(str(number), clients.Finished())
    assert len(list(log.everything())) <= eventlog.MAX_MARKS + 11
