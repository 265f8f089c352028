"""Gives a session its connection: to a new pool, or to a kept one that is running."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from nbdist._client import places, remote_place, sent_variables
from nbdist._client.connection import Connection
from nbdist._client.places import Place
from nbdist._client.places import PoolHasEnded as PoolHasEnded
from nbdist._errors import NotebookUnreachable, OptionError, RankDiedError
from nbdist._launch import registry, slurm_jobs
from nbdist._launch.options import Options
from nbdist._protocol import clients
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.listener import Listener, ListenerFactory

_SECONDS_TO_SHUT_DOWN = 60.0
_SECONDS_BETWEEN_POLLS = 0.1
_OPTION_NAMES = {"host_list": "hosts", "pythons": "python", "guard": "no-guard"}


def start(options: Options, listen: ListenerFactory) -> Connection:
    remark = ""
    if notice := sent_variables.describe_at_start(options):
        listener = listen()
        listener.note(notice)
        listener.finish(None)
    if not options.starts_on_first_host:
        try:
            return _start(places.launch(options), options, listen())
        except NotebookUnreachable as error:
            first = options.host_list[0].name
            remark = f"{error}, so the coordinator runs on {first}. --coordinator first-host goes there at once."
    listener = listen()
    if remark:
        listener.note(remark)
    listener.progress(f"Reaching {options.host_list[0].name}…")
    try:
        place = remote_place.launch(options)
    except BaseException:
        listener.progress("")
        listener.finish(None)
        raise
    return _start(place, options, listener)


def _start(place: Place, options: Options, listener: Listener) -> Connection:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(place.release)
        try:
            place.check()
        except OSError as error:
            places.fail_to_start(error.strerror or str(error))
        except places.PoolGone:
            places.fail_to_start("its launcher has ended", place.end_of_log())
        connection = Connection(place)
        on_failure.callback(shut_down, connection)

        def announce(_: object) -> None:
            if options.keep:
                place.keep()
                listener.note(describe_keeping(options))

        try:
            connection.begin(clients.Start(), listener, conclude=announce).result()
        except RankDiedError:
            places.fail_to_start("its coordinator has ended", place.end_of_log())
        on_failure.pop_all()
    return connection


@contextlib.contextmanager
def forgetting_an_ended_pool() -> Iterator[None]:
    """Remove an ended pool from the registry as its error is raised, so that the user is told only once."""
    try:
        yield
    except PoolHasEnded as ended:
        registry.release(ended.entry)
        raise


def forget_if_ended(name: str | None) -> None:
    with contextlib.suppress(PoolHasEnded), forgetting_an_ended_pool():
        connection = attach(name) if name else None
        if connection:
            connection.close()


def attach(name: str, wanted: Options | None = None) -> Connection | None:
    """None if there is no pool of that name. Whatever this raises, the pool is untouched."""
    entry = registry.read(name)
    place = _find(entry) if entry else None
    if entry is None or place is None:
        return None
    connection = Connection(place, looked_at=None if entry.is_kept else entry)
    try:
        connection.ask(clients.GetActivity())
        if not connection.pool.description:
            raise OptionError(f"the pool {name} is still starting: run this again when it is up")
        differing = _differences(connection.pool.options, wanted) if wanted else []
        if differing:
            raise OptionError(
                f"the pool {name} is running with other options ({', '.join(differing)}). Join it as it is with "
                f"%dist_attach {name}, end it with `nbdist stop {name}`, or choose another name"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def _find(entry: registry.KeptPool) -> Place | None:
    """A batch job's entry goes as soon as it is found to have ended, since its log has the story."""
    try:
        if entry.needs_ssh:
            return remote_place.find(entry)
        if entry.needs_its_gateway:
            from nbdist._client import gateway_place  # ZeroMQ is slow to import

            return gateway_place.find(entry)
        return places.find(entry.name)
    except PoolHasEnded:
        if entry.slurm or not entry.is_kept:
            registry.release(entry)
        raise


def attach_by_name(name: str | None) -> Connection:
    """Attach to that kept pool or job. Without a name, that is the only kept pool, or else the only job."""
    chosen = _only_name() if name is None else _full_name(name)
    connection = attach(chosen) if chosen else None
    if connection:
        return connection
    known = all_names()  # `attach` may just have removed a pool that ended on another machine
    others = f"You have {', '.join(known)}" if known else "Start one with %dist_init --keep NAME"
    named = f" named {name}" if name else ""
    unlisted = "A job that waits for its nodes is not listed, and its log says who has come"
    raise OptionError(f"found no running job and no kept pool{named}. {others}. {unlisted}")


def all_names() -> list[str]:
    return [*registry.names(), *(job.name for job in registry.running_jobs())]


def _only_name() -> str | None:
    jobs = [job.name for job in registry.running_jobs()]
    if len(registry.names()) + len(jobs) > 1:  # a pool that is alone stays, so that the user hears why it has ended
        _forget_pools_of_ended_jobs()
    kept = registry.names()
    if len(kept or jobs) > 1:
        raise OptionError(f"name one of your kept pools or jobs: {', '.join([*kept, *jobs])}")
    return next(iter(kept or jobs), None)


def _forget_pools_of_ended_jobs() -> None:
    in_slurm = [entry for entry in registry.entries(is_kept=True) if entry.slurm]
    ended = slurm_jobs.ended({entry.slurm for entry in in_slurm if entry.slurm})
    for entry in in_slurm:
        if entry.slurm in ended:
            with contextlib.suppress(OptionError):  # it has escaped Slurm, and cannot be attached to
                forget_if_ended(entry.name)


def _full_name(name: str) -> str:
    """A Slurm job's id stands for the pool or job that runs in it."""
    if name.isdecimal() and registry.read(name) is None:
        for entry in (*registry.entries(is_kept=True), *registry.running_jobs()):
            if entry.slurm and entry.slurm.id == name:
                return entry.name
    return name


def shut_down(connection: Connection) -> bool:
    """Returns once every process of the pool has gone. False if it does not answer."""
    try:
        with contextlib.suppress(OptionError, RankDiedError):  # it has ended already
            connection.begin(clients.Shutdown())
        for _ in range(int(_SECONDS_TO_SHUT_DOWN / _SECONDS_BETWEEN_POLLS)):
            has_ended = connection.await_end(_SECONDS_BETWEEN_POLLS)
            if has_ended or connection.is_cut_off:
                break
        if has_ended:
            connection.place.forget()
        return has_ended
    finally:
        connection.close(clients.SHUT_DOWN)
        connection.place.release()


def describe_keeping(options: Options) -> str:
    name = options.keep
    limit = options.keep_timeout
    end = f", or by itself after {describe_duration(limit)} with no client and no cell" if limit < math.inf else ""
    joins = f"It is kept as {name}: %dist_attach {name} joins it again."
    return f"{joins} It ends with %dist_shutdown or `nbdist stop {name}`{end}."


def describe_activity(activity: clients.Activity) -> str:
    time = describe_duration(activity.seconds)
    job = next(iter(activity.jobs), None)
    doing = f"It is running {job.title} for {job.who}, begun {time} ago." if job else f"It has been idle for {time}."
    if job and job.id in activity.paused:
        doing += f" That is paused by {activity.paused_by}." if activity.paused_by else " That is paused."
    doing += "".join(f" Beside it runs {other.title} for {other.who}." for other in activity.jobs[1:])
    if job is None and activity.last_ended:
        doing += f" {describe_end(activity.last_ended)}"
    others = [f"Attached: {', '.join(activity.clients)}."] if activity.clients else []
    return " ".join([*activity.trouble, doing, *others])


def describe_end(cell: clients.EndedCell) -> str:
    if cell.failure:
        return f"Its last cell, {cell.began.title}, did not finish: {cell.failure.rstrip('.')}."
    return f"Its last cell, {cell.began.title}, finished."


def _differences(running: Options, wanted: Options) -> list[str]:
    names = [field.name for field in dataclasses.fields(Options) if field.compare]
    differing = [name for name in names if getattr(running, name) != getattr(wanted, name)]
    if "num_processes" in differing and [host.name for host in running.host_list] == [
        host.name for host in wanted.host_list
    ]:
        differing = [name for name in differing if name != "host_list"]
    return [f"--{_OPTION_NAMES.get(name, name).replace('_', '-')}" for name in differing]
