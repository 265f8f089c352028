"""Judges what a user has against what the user should have, and against what the user was told.

A state is what `probe.state` returns, and a list of them is by rank.
"""

import re

_NAMES_IN_MESSAGES = {
    "model's buffers": r"running_mean",
    "random state": r"random state",
    "loader's position": r"The position of [^.]*\bloader\b",
}
# A sentence that reports a success is no excuse for what it names. Only the buffers of replicas are not claimed.
_SUCCESSES = ("Checked", "Copied", "Moved", "Replicas", "Restored", "Saved")


class Finding(AssertionError):
    """State was lost, invented or changed, or a command failed that should have worked."""


def is_told(name, message):
    if name == "model's buffers" and re.search(r"Replicas, with any buffers[^`]*: [^.]*`model`", message):
        return True
    sentences = re.split(r"(?<=\.)\s+", message)
    caveats = " ".join(sentence for sentence in sentences if not sentence.startswith(_SUCCESSES))
    pattern = _NAMES_IN_MESSAGES.get(name, rf"`{name}[`.\[]")
    return bool(re.search(pattern, caveats))


def differences(found, expected):
    """As text, and empty if there are none."""
    parts = []
    for rank, (has, should_have) in enumerate(zip(found, expected, strict=True)):
        names = [name for name in {**should_have, **has} if has.get(name) != should_have.get(name)]
        if names:
            parts.append(f"{', '.join(names)} on rank {rank}")
    return "; ".join(parts)


def put_back(before, now, original):
    """The state `before`, but with the original of each part that has gone back to its original by now."""
    return {name: original[name] if now.get(name) == original[name] else value for name, value in before.items()}


def names_that_differ(states):
    return {name for name in states[0] if any(state.get(name) != states[0][name] for state in states)}


def wrongly_recovered(before, survivors, after, message, seen_to_differ=()):
    """What a recovery got wrong without saying so, as text.

    `before` is every rank's state at the kill, and `survivors` has theirs just before the recovery, by rank. They
    may have gone on a little after the kill. So what all ranks had in common must now be as on a survivor, and what
    was a rank's own must be as that rank last had it. What had differed between two cells may be lost, but no message
    excuses a survivor's value in its place.
    """
    wrong = []
    for name in {name: None for state in (*before, *after) for name in state}:
        was_shared = all(state.get(name) == before[0].get(name) for state in before)
        for rank, state in enumerate(after):
            if was_shared and rank in survivors:
                right = [survivor.get(name) for survivor in survivors.values()]
            elif was_shared:
                right = [after[survivor].get(name) for survivor in survivors]
            else:
                right = [survivors.get(rank, before[rank]).get(name)]
            is_excused = rank not in survivors and _is_excused(name, state, message)
            if name in seen_to_differ and name in state:
                is_excused &= all(state[name] != survivor.get(name) for survivor in survivors.values())
            if state.get(name) not in right and not is_excused:
                wrong.append(f"{name} on rank {rank}")
    return ", ".join(wrong)


def _is_excused(name, state, message):
    """The buffers also go with a model that is lost as a whole."""
    if name == "model's buffers" and "model" not in state:
        return is_told("model", message)
    return is_told(name, message)
