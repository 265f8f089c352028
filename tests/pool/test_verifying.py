"""`%dist_verify` on real ranks. tests/unit/test_verification.py has the verdicts' rules."""

import pytest

import nbdist
from nbdist._protocol.report import Report
from nbdist._protocol.requests import Verify
from support import public_models, table, verifying, wait_until
from support.verifying import PLAIN, STEP


@pytest.mark.parametrize("name", verifying.MISTAKES)
def test_a_mistake_is_placed_and_its_mended_form_passes(warm_pool, name):
    verifying.check_mistake(warm_pool(2), verifying.MISTAKES[name])


@pytest.mark.parametrize("name", verifying.RIGHT)
def test_a_right_step_passes(warm_pool, name):
    verifying.check_words(warm_pool(2), verifying.RIGHT[name])


@pytest.mark.parametrize("name", verifying.ON_FOUR_RANKS)
def test_a_mesh_passes(warm_pool, name):
    verifying.check_words(warm_pool(4), verifying.ON_FOUR_RANKS[name])


@pytest.mark.parametrize(("kind", "parallelism"), [("GPT-2", "Trainer"), ("Llama", "tensor parallelism")])
def test_transformers_models_pass_in_bfloat16(warm_pool, kind, parallelism):
    session = warm_pool(2)
    session.run(public_models.SET_UP)
    public_models.prepare(session, kind, parallelism, "bfloat16", seed=0)
    assert session.verify(STEP).kind == "ok"


@pytest.mark.parametrize("trouble", verifying.TROUBLES)
@pytest.mark.parametrize("model", verifying.MODELS)
def test_training_goes_on_bit_for_bit(warm_pool, model, trouble):
    verifying.check_nothing_changes(warm_pool(2), model, trouble)


ACCUMULATING = """
model, twin = sharded(Net(layers=1)), sharded(Net(layers=1))
def accumulate(model, reduces, fails=False):
    for each in reduces:
        model.set_requires_gradient_sync(each)
        plain_step(model, batch)
        assert not fails
"""


@pytest.mark.parametrize(
    "step",
    [
        "accumulate(model, [True, False])",
        "accumulate(model, [False])",
        "accumulate(model, [False, True], fails=True)",
        "model(batch['x'] + 0)",
    ],
)
def test_fsdp2_keeps_nothing_of_an_unfinished_step(warm_pool, step):
    session = warm_pool(2)
    verifying.prepare(session, ACCUMULATING)
    names = session.pull("sorted(globals())")
    with pytest.raises((nbdist.DistributedError, nbdist.OptionError)):
        session.verify(step)
    assert session.pull("sorted(globals())") == names
    verifying.require_no_change(session, "step(model, batch)\nstep(twin, batch)")
    session.run("assert state_of(model)[1] == state_of(twin)[1]")


def test_a_new_ddp_model_rounds_as_it_would_have(warm_pool):
    session = warm_pool(4)
    verifying.prepare(session, "model, twin = DDP(Net()), DDP(Net())")
    session.verify(STEP)
    session.run("step(model, batch)\nstep(twin, batch)\nassert state_of(model)[1] == state_of(twin)[1]")


@pytest.mark.parametrize("when", ["dist.get_world_size() > 1", "dist.get_world_size() == 1"])
def test_the_stop_button_changes_nothing(warm_pool, tmp_path, when):
    session = warm_pool(2)
    reached = tmp_path / "reached"
    trouble = f"def trouble():\n    if rank == 0 and {when}:\n        pathlib.Path({str(reached)!r}).touch()\n"
    twins = verifying.TWINS.format(model=verifying.MODELS["FSDP2"])
    verifying.prepare(session, f"{twins}{trouble}        while True: time.sleep(0.01)")
    job = session.begin(Verify(STEP))
    wait_until(reached.exists)
    job.stop()
    with pytest.raises(nbdist.Interrupted):
        job.result()
    session.run(f"assert dist.get_world_size() == world_size == 2\n{verifying.GO_ON}")


SMALL = "model = DDP(Net(layers=1))\n"
WITH_STEP = SMALL + "def step(model, batch):\n    "
SHARDING_OPTIMIZER = """
class Sharding(torch.optim.SGD):
    def step(self):
        average(model)
        super().step()
model = Net(layers=1)
optimizer = Sharding(model.parameters())
"""
GREEDY = "from nbdist._training.verify import memory\nmemory.available_memory = lambda: {}\n"


@table(
    "setup, step, against, words",
    {
        "no backward pass": (SMALL, "model(batch['x'])", None, "runs no backward pass"),
        "gradients cleared": (SMALL, f"{STEP}\nmodel.zero_grad()", None, "leaves no gradient"),
        "a loss of zero": (SMALL, "(model(batch['x']).sum() * 0).backward()", None, "no gradient but zeros"),
        "NaN on both sides": (SMALL, "(model(batch['x']).sum() * torch.nan).backward()", None, "--check"),
        "batches of other lengths": (
            SMALL + "batch = {key: value[:, : 4 + rank] for key, value in batch.items()}",
            STEP, None, r"`batch\['x'\]` is \[4, 4\] on rank 0, and \[4, 5\] on rank 1",
        ),
        "a rank's own number": (
            SMALL + "n = 3 + rank", "(model(batch['x']).sum() / n).backward()", None, "`n` is a single value",
        ),
        "a batch that the step picks": (
            WITH_STEP + "plain_step(model, share(rank, 2))", "step(model, None)", None, "did not get the inputs of all",
        ),
        "data that the step draws": (
            WITH_STEP + "model(torch.randint(12, (4, 8))).sum().backward()", "step(model, None)", None, "draws its own",
        ),
        "nothing parallel": ("model, batch = Net(layers=1), whole", STEP, None, "does not communicate"),
        "an iterator inside": (SMALL + "data = iter([batch])", "for each in data: step(model, each)", None, "for good"),
        "FSDP1 under no_sync": (
            "model = FSDP(Net(layers=1), device_id=device)", f"with model.no_sync(): {STEP}", None, "under no_sync",
        ),
        "an iterator": (SMALL + "data = iter([batch])", "step(model, next(data))", None, "from an iterator for good"),
        "NumPy's noise": (
            WITH_STEP + "out = model(batch['x'])\n"
            "    (out * torch.tensor(numpy.random.rand(*out.shape))).mean().backward()",
            STEP, None, "NumPy's or Python's generator",
        ),
        "layers split by hand": (
            "model, batch = split_by_hand(), whole", STEP, None, "`blocks.0.attn.q.weight` differs between ranks 0-1",
        ),
        "a pipeline": (verifying.STAGES.format(tied=False, scales=True), STEP, None, "--against"),
        "a reference with other weights": (
            SMALL + "plain = Net(layers=1).apply(lambda m: hasattr(m, 'reset_parameters') and m.reset_parameters())",
            STEP, PLAIN, "other weights than the ranks",
        ),
        "a parameter that the ranks lack": (
            SMALL + "plain = Net(layers=1)\nplain.head.bias = nn.Parameter(torch.zeros(12))",
            STEP, PLAIN, "not hold all of the reference's `head.bias`",
        ),
        "a typo in the reference": (SMALL, STEP, "plain_step(plian, whole)", "NameError: name 'plian'"),
        "an optimizer that reduces": (SHARDING_OPTIMIZER, f"{STEP}\noptimizer.step()", None, "`Sharding` gets them"),
        "FSDP2 in the middle of accumulating": (
            "model = sharded(Net(layers=1))\nmodel.set_requires_gradient_sync(False)\nstep(model, batch)",
            STEP, None, "is accumulating",
        ),
    },
)  # fmt: skip
def test_what_cannot_be_compared_is_refused(warm_pool, setup, step, against, words):
    session = warm_pool(2)
    verifying.prepare(session, setup)
    with pytest.raises(nbdist.OptionError, match=words):
        session.verify(step, against)
    session.run("assert state_of(model) == before")


@table(
    "setup, words",
    {
        "the gradients": (GREEDY.format(10_000) + SMALL, "copies of the ranks' gradients would not fit"),
        "the weights": (GREEDY.format(100_000) + "model = sharded(Net())", "its gradients would not fit"),
        "the activations": (
            GREEDY.format(500_000_000) + WITH_STEP + "torch.ones(500_000_000 if world_size == 1 else 1)\n"
            "    plain_step(model, batch)",
            "does not fit in the memory of rank 0",
        ),
    },
)  # fmt: skip
def test_a_reference_that_does_not_fit_is_refused(pool, setup, words):
    session = pool(2)
    verifying.prepare(session, setup)
    with pytest.raises(nbdist.OptionError, match=words):
        session.verify(STEP)
    session.run("assert state_of(model) == before\ntorch.empty(500_000_000)")


def test_the_magics_show_a_report_and_a_difference_ends_the_cell(notebook):
    notebook.run(f"%%distributed\n{verifying.PRELUDE}{verifying.DEFAULTS}model = Net()")
    wrong = notebook.attempt("%dist_verify step(model, {**batch}) --against plain_step(plain, whole)  # by hand")
    assert wrong.status == "error"
    assert "VerificationError" in wrong.text and "blocks.0-2.mlp.up" in wrong.text
    assert Report.from_json(wrong.report).differences[0].phase == "gradient"

    right = notebook.run("%%dist_verify\nprint('once')\nstep(model, batch)\naverage(model)")
    assert right.report["kind"] == "ok" and right.text.count("once") == 1

    failed = notebook.attempt("%%dist_verify\nstep(model, batch)\n1 / 0")
    assert "line 3\n      1 / 0" in failed.text
    for line, words in {
        "": "give the code",
        "step": "runs nothing",
        "--agains x": "no option",
        "f(": "not Python",
    }.items():
        assert words in notebook.attempt(f"%dist_verify {line}").text
