"""Plants each cause, and compares the gain that the profile promises with that of really mending it."""

import statistics

import nbdist
from nbdist._protocol.report_text import profile_text
from support.slow_training import CAUSES, prepare

STEPS = 30
TIMED = f"""
dist.barrier()
began = time.perf_counter()
train({STEPS})
dist.barrier()
seconds = time.perf_counter() - began
"""


def quiet_session(size):
    return nbdist.start(size, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""})


def chosen(words):
    return {name: cause for name, cause in CAUSES.items() if not words or any(word in name for word in words)}


def measure(words, verbose):
    print("| Cause | Ranks | Found first | Promised | Mended | Error | After the mend |\n|---|---|---|---|---|---|---|")
    errors = {}
    for size in (2, 4):
        with quiet_session(size) as session:
            for name, cause in chosen(words).items():
                if cause.size == size:
                    errors[name] = _measure_one(session, name, cause, verbose)
    exact = [error for name, error in errors.items() if CAUSES[name].is_exact]
    print(f"\nMedian error of {len(errors)}: {statistics.median(errors.values()):.1%}.", end=" ")
    print(f"Largest of the {len(exact)} exact mends: {max(exact, default=0):.1%}.")


def _measure_one(session, name, cause, verbose):
    seconds = {}
    reports = {}
    for bug in (True, False):
        prepare(session, cause, bug)
        session.run(TIMED)
        seconds[bug] = session.pull("seconds", 0)
        reports[bug] = session.run(f"train({STEPS if bug else 12})", profile=True).report
    gain = seconds[True] / seconds[False]
    first = next(iter(reports[True].bottlenecks), None)
    is_right = first and first.code == cause.code and cause.ranks in (None, tuple(first.ranks))
    is_right = is_right and all(word in first.text for word in cause.mentions)
    promised = first.speedup if first else 1.0
    found = f"{first.code if first else 'nothing'}{'' if is_right else ' (wrong)'}"
    left = ", ".join(f"{each.code} {each.speedup:.2f}" for each in reports[False].bottlenecks) or "nothing"
    error = abs(promised / gain - 1)
    label = name if cause.is_exact else f"{name} (inexact)"
    print(f"| {label} | {cause.size} | {found} | {promised:.2f} | {gain:.2f} | {error:.1%} | {left} |", flush=True)
    if verbose:
        print(profile_text(reports[True]), end="\n\n")
    return error
