"""Notices hosts that have gone quiet, gives them up in time, and notices when they are back."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._launch.options import Options
from nbdist._protocol.launcher import Loss

_SECONDS_BETWEEN_POLLS = 0.25
_SECONDS_BETWEEN_LOCAL_POLLS = 1.0
_USUAL_SECONDS_UNANSWERED = 1.6  # probes are a second apart
_USUAL_SECONDS_OF_SILENCE = 3.0
_MIN_PATIENCE_WITH_A_BUSY_HOST = 30.0
_SECONDS_FOR_THE_LAUNCHER_TO_SAY_WHY = 3.0


@dataclass(frozen=True)
class Signs:
    silence: float
    """Seconds since the supervisor's last message."""
    unanswered: float
    """Seconds since the host's operating system last answered."""
    lifeline_ending: str = ""


def assess(name: str, signs: Signs, options: Options) -> tuple[float, Loss | None]:
    """For how long the host has been unusually quiet, and whether to give it up. Pure."""
    unusual = signs.unanswered > _USUAL_SECONDS_UNANSWERED or signs.silence > _USUAL_SECONDS_OF_SILENCE
    quiet_for = max(signs.silence, signs.unanswered) if unusual else 0.0
    if signs.lifeline_ending == "timed out":
        return quiet_for, Loss(f"{name} was cut off for {options.orphan_timeout:g} s (--orphan-timeout)")
    if signs.lifeline_ending:
        overdue = signs.silence > _SECONDS_FOR_THE_LAUNCHER_TO_SAY_WHY
        return max(quiet_for, signs.silence), Loss(f"{name} has dropped out of the pool") if overdue else None
    if quiet_for and signs.unanswered > options.host_timeout:
        return quiet_for, Loss(f"{name} is down or cut off from the network", may_return=True, by_network=True)
    if signs.silence > max(options.frozen_timeout, _MIN_PATIENCE_WITH_A_BUSY_HOST):
        return quiet_for, Loss(f"the supervisor on {name} is stopped or stuck", may_return=True)
    return quiet_for, None


async def watch_hosts(pool: Pool) -> None:
    seconds = _SECONDS_BETWEEN_POLLS if any(host.is_remote for host in pool.hosts) else _SECONDS_BETWEEN_LOCAL_POLLS
    while True:
        await pool.sleep(seconds)
        for host in pool.hosts:
            # Silence is counted in polls, not by the clock, since a stopped coordinator hears nobody.
            host.silence += seconds
            if host.lost is None or host.lost.may_return:
                _check_host(pool, host)


def _check_host(pool: Pool, host: Host) -> None:
    signs = Signs(host.silence, 0.0)
    if lifeline := host.lifeline:
        unanswered = lifeline.seconds_unanswered
        unanswered = host.silence - _USUAL_SECONDS_UNANSWERED if unanswered is None else unanswered
        signs = dataclasses.replace(signs, unanswered=unanswered, lifeline_ending=lifeline.ending)
    host.answers = signs.unanswered <= _USUAL_SECONDS_UNANSWERED
    host.quiet_for, loss = assess(host.name, signs, pool.options)
    if loss and not (host.lost and loss.may_return):
        pool.lose(host, loss)
