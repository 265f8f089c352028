"""Random sequences of what a user does around a training, which must leave it the same run: see docs/reliability.md.

`plans` draws the actions, `player` does them, and `oracle` and `reference` say what must come of them.
"""

from support.sequences import plans
from support.sequences.oracle import Finding
from support.sequences.player import Player

_MESSAGES_SHOWN = 8


def play(stage, seed):
    """Play one sequence, and return the player. Raises a `Finding` that holds all that is needed to replay it."""
    plan = plans.draw(seed)
    player = Player(stage, plan)
    try:
        for number, action in enumerate(plan.actions):
            try:
                player.play(action)
            except Exception as error:
                story = _story(plan, number, error, player.transcript)
                stage.start_afresh()
                raise Finding(story) from error
    finally:
        player.tidy()
    return player


def _story(plan, failed, error, transcript):
    problem = str(error) if isinstance(error, Finding) else repr(error)
    lines = [f"{plan}: {problem.strip()}"]
    for number, action in enumerate(plan.actions):
        lines.append(f"  {'>' if number == failed else ' '} {action}")
    lines.append("The last that the user did and saw:")
    lines += [f"    {line}" for text in transcript[-_MESSAGES_SHOWN:] for line in text.splitlines()]
    lines.append(f'To play it alone: make soak ARGS="sequences --replay {plan.seed}"')
    return "\n".join(lines)
