"""--save-every: when it saves, what it keeps, and what a restore says of its saves."""

import pytest

import nbdist
from support import resuming, wait_until
from support.faults import PRELUDE, failure_of
from support.resuming import LOOPS, NAMES, SETUP

ALL_SEE = """
def all_see(file):
    seen = torch.tensor(int(os.path.exists(file)))
    dist.all_reduce(seen)
    return seen == world_size
"""


@pytest.fixture
def session(warm_pool):
    session = warm_pool(2)
    session.run(PRELUDE + SETUP + "fresh()")
    return session


@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_is_the_same_run(session, loop):
    resuming.check_resuming(session, loop)


def test_a_save_in_mid_epoch_says_what_had_not_run(session):
    session.save(*NAMES)
    session.run(LOOPS["epochs"], save_every=7)
    said = session.restore()
    assert "line 2 (`for x in loader:`) is not in it" in said
    assert "such as a step of `by_epoch`," in said
    assert "lacks" not in said


def test_a_restore_names_what_the_loop_changes_and_the_save_lacks(session):
    session.run(
        "class Run: pass\nrun = Run()\nrun.model, run.seen, run.name = model, 0, 'a'\n"
        "unchanged, batches = torch.ones(9), iter(range(99))"
    )
    session.save("run", "optimizer", "step")
    session.run("for step in range(1, 9):\n    loss = next(batches)\n    learn()\n    run.seen += 1", save_every=4)
    assert session.restore().endswith(
        "It lacks `average`, `batches`, `by_epoch`, `by_step`, `run.seen`, which the run also changes."
    )


@pytest.mark.parametrize(
    ("line", "lacking"),
    [
        ("if step == 1: scale = torch.rand(1).item()\n    learn(scale * torch.ones(4, 4))", "`scale`"),
        ("learn()\n    if step == 2: model.module[2].p = 0.1", "`model.module.2.p`"),
        ("learn()\n    if step == 2: model.module[1].eval()", "`model.training`"),
        ("learn()\n    if step == 4: model.module[0].requires_grad_(False)", "`model.requires_grad`"),
        ("learn()\n    model(torch.ones(4, 4)).sum().backward()", "the gradients"),
        ("model.train()\n    sampler.set_epoch(step)\n    learn()\n    if step % 2 == 0: score = model.eval()", None),
    ],
)
def test_a_restore_names_what_else_the_loop_carries_over(session, line, lacking):
    session.run("sampler = torch.utils.data.DistributedSampler(range(8))")
    session.save(*NAMES)
    session.run(f"for step in range(1, 5):\n    {line}", save_every=4)
    said = session.restore()
    assert f"It lacks {lacking}" in said if lacking else said.endswith(" old.")


def test_a_turn_with_two_optimizers_is_saved_after_both(session):
    session.run("other = torch.optim.SGD([nn.Parameter(ones(1))], 0.1)")
    session.save(*NAMES, "other")
    session.run(
        "for epoch in range(3):\n    for _ in range(2):\n        learn()\n    other.step()\n    step += 1", save_every=4
    )
    assert session.restore().endswith(" old.")
    assert session.pull("step") == [2, 2]


def test_the_last_two_saves_stay_and_so_does_the_last_finite_one(session, tmp_path):
    session.save(*NAMES, to=tmp_path)
    session.run(LOOPS["for"], save_every=2)
    assert len(list(tmp_path.iterdir())) == 2
    session.run(
        "for step in range(17, 41): learn(torch.full((4, 4), float('nan')) if step == 25 else None)", save_every=4
    )
    assert len(list(tmp_path.iterdir())) == 3
    said = session.restore(source=tmp_path)
    assert session.pull("step") == [24, 24]
    assert "It is the last finite one" in said
    assert "NaN or inf in" in session.restore(source=said.partition("--from ")[2].partition("`")[0])
    assert session.pull("step") == [40, 40]


def test_a_model_that_is_built_anew_does_not_push_out_the_trained_one(session, tmp_path):
    session.save(*NAMES, to=tmp_path)
    session.run(LOOPS["for"] + "\nright = state()[0][:4]", save_every=8)
    trained = max(tmp_path.iterdir())
    session.run("fresh()\nfor step in range(1, 6): learn()", save_every=1)
    assert f"another run, and `%dist_restore --from {trained}`" in session.restore(source=tmp_path)
    session.restore(source=trained)
    session.run("assert step == 16 and state()[0][:4] == right")


def test_a_snapshot_in_a_pause_leaves_the_cells_saves_alone(session, tmp_path):
    session.save(*NAMES)
    go_on = tmp_path / "go on"
    session.submit(f"{ALL_SEE}while step % 5 or not all_see({str(go_on)!r}):\n    learn()\n    step += 1", save_every=5)
    wait_until(lambda: session.peek("step", 0))
    session.pause()
    session.save("model", "step", to=tmp_path / "snapshot")
    paused_at = session.pull("step", 0)
    session.resume()
    wait_until(lambda: session.peek("step", 0) > paused_at + 5)
    go_on.touch()
    session.wait()
    last = session.pull("step", 0)
    assert "`optimizer`" in session.restore()
    assert session.pull("step", 0) == last
    session.run("for step in range(step + 1, step + 4): learn()", save_every=1)
    session.restore(source=tmp_path / "snapshot")
    assert session.pull("step", 0) == paused_at


def test_a_snapshot_is_the_last_save_only_while_its_pause_lasts(session):
    session.save(*NAMES)
    session.submit("while True:\n    learn()\n    step += 1")
    wait_until(lambda: session.peek("step", 0))
    session.pause()
    session.save("step")
    assert session.restore().startswith("Restored `step` from")
    session.interrupt()
    assert session.restore().startswith("Restored `model`, `optimizer`")


def test_a_snapshot_without_the_optimizer_is_neither_repeated_nor_mixed_into_the_run(session, tmp_path):
    session.save(*NAMES, to=tmp_path)
    assert "--save-every still repeats the earlier" in session.save("model", "step", to=tmp_path)
    session.run("for step in range(1, 6): learn()", save_every=4)
    session.save("model", "step", to=tmp_path)
    assert "A later save holds only `model`, `step`" in session.restore(source=tmp_path)
    assert session.pull("step, by_step.last_epoch", 0) == (4, 4)


def test_ranks_at_different_steps_make_no_save(session):
    session.run("model = DDP(nn.Linear(4, 1))\noptimizer = torch.optim.SGD(model.parameters(), 0.1)")
    session.save("model", "optimizer")
    before = session.pull("model.module.weight", 0)
    uneven = "for _ in range(3):\n    with model.join():\n        for _ in range(5 - rank):\n            learn()"
    session.run("average = []\n" + uneven, save_every=10)
    session.restore()
    assert all(weight.equal(before) for weight in session.pull("model.module.weight"))


def test_replicas_that_differ_by_design_come_back_as_they_were(session):
    session.save("model", "optimizer")
    session.run("for _ in range(3):\n    with model.no_sync():\n        learn()\nright = state()[0][:4]", save_every=3)
    session.run("fresh()")
    assert "differed between the ranks" in session.restore()
    session.run("assert state()[0][:4] == right")


def test_a_turn_that_an_error_cuts_short_is_not_saved(session):
    session.save(*NAMES)
    loop = "try:\n    while True:\n        learn()\n        assert step < 3\n        step += 1\nfinally:\n    step = -1"
    failure_of(session, loop, save_every=2)
    session.restore()
    assert session.pull("step") == [2, 2]


def test_a_restore_is_all_that_save_every_needs(session, tmp_path):
    session.save(*NAMES, to=tmp_path)
    session.run(LOOPS["for"], save_every=8)
    with nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as next_day:
        next_day.run(PRELUDE + SETUP + "fresh()")
        with pytest.raises(nbdist.OptionError, match=r"neither written nor restored.*%dist_restore.*--overwrite"):
            next_day.save(*NAMES, to=tmp_path)
        next_day.restore(source=tmp_path, missing_ok=True)
        next_day.run("for step in range(step + 1, 23): learn()", save_every=2)
        next_day.restore()
        assert next_day.pull("step") == [22, 22]
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(nbdist.OptionError, match="neither written nor restored"):
        session.save(*NAMES, to=tmp_path)


TRAINERS = {
    "transformers": """
import transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))
arguments = transformers.TrainingArguments(folder, max_steps=4, use_cpu=True, save_strategy="no", ddp_backend="gloo")
trainer = transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=[1, 2], labels=[1, 2])] * 64)
train = trainer.train
""",
    "lightning": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model = Model()
trainer = lightning.Trainer(max_steps=4, devices=2, accelerator="cpu", logger=False, enable_checkpointing=False)
train = lambda: trainer.fit(model, DataLoader(torch.randn(64, 4), 4))
""",
}


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_frameworks_trainer_may_be_among_the_names(pool, tmp_path, framework):
    session, build = pool(2), f"{PRELUDE}{SETUP}folder = {str(tmp_path / 'own')!r}{TRAINERS[framework]}"
    session.run(build)
    session.save("model", "trainer", to=tmp_path)
    session.run("train()\nright = [p.tolist() for p in model.parameters()]", save_every=2)
    session.run(build)
    assert "the framework's own checkpoints" in session.restore(source=tmp_path)
    session.run("assert [p.tolist() for p in model.parameters()] == right")
    session.save("model", "trainer", to=tmp_path)


def test_three_ranks_are_told_that_ddp_rounds_its_first_step_differently(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE + SETUP + "fresh()\nfor _ in range(3): learn()")
    session.save("model", "optimizer")
    assert "rounding" not in session.restore()
    session.run("fresh()")
    assert "the same up to rounding" in session.restore()
