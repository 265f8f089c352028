"""Faults in training, after which only the report's commands are run. gloo, NCCL and the soak share these."""

from pathlib import Path

from support import PATIENCE
from support.faults import failure_of

TRAINER = (Path(__file__).parent / "trainer.py").read_text()
LINES = ("top", "forward", "before backward", "backward", "before step", "before update", "before schedule", "end")
REPLICATED = ("ddp", "amp", "by hand", "accelerate", "fabric")
SHARDED = ("fsdp", "fsdp1", "fsdp1 with views", "tensor parallel", "pipeline", "zero")


def obey(session, report):
    for command in report.commands:
        {"%dist_recover": session.recover, "%dist_restore": session.restore}[command]()


def begin_training(session, kind):
    """Returns the `save_every` with which to train on: shards have no replica to come back from."""
    session.run(f"trainer = Trainer({kind!r})\ntrainer.train(2)", timeout=PATIENCE)
    if kind in REPLICATED:
        return None
    session.save("trainer")
    return 1


def assert_trains_on(session, save_every=None):
    session.run("trainer.check()\ntrainer.train(2)\ntrainer.check()", timeout=PATIENCE, save_every=save_every)


def check_every_line(session, kind, lines=LINES):
    session.run(TRAINER, timeout=PATIENCE)
    save_every = begin_training(session, kind)
    for number, line in enumerate(lines):
        fault = (number % session.world_size, line, number % 2, "raise")
        error = failure_of(session, f"trainer.train(4, {fault})", save_every=save_every)
        assert error.report.blame == [fault[0]] and "Not checked" not in str(error), str(error)
        obey(session, error.report)
        try:
            assert_trains_on(session, save_every)
        except Exception as wrong:
            raise AssertionError(f"after a fault at {line!r}: {error}") from wrong


def check_a_death(session, kind, victim):
    session.run(TRAINER, timeout=PATIENCE)
    save_every = begin_training(session, kind)
    error = failure_of(session, f"trainer.train(4, ({victim}, 'before step', 1, 'exit'))", save_every=save_every)
    assert error.report.commands == ["%dist_recover"]
    text = session.recover()
    if save_every:
        assert "The last save" in str(error) and "%dist_restore" in text, text
        session.run(f"trainer = Trainer({kind!r})", timeout=PATIENCE)
        session.restore()
    else:
        assert "`trainer" not in text.partition("lacks")[2] and "`trainer.optimizer`" in text, text
    session.run(f"assert trainer.steps == {3 if save_every else 4}, trainer.steps")
    assert_trains_on(session)
