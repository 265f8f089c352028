"""Which evidence leads to which advice. Advice is text, so each row has a few words that it must and must not have."""

from dataclasses import replace

from nbdist._diagnosis import Finding, judge
from nbdist._diagnosis.advice import advise
from nbdist._diagnosis.judge import OVERSIZED_MESSAGE
from nbdist._protocol import facts
from nbdist._protocol.clues import Clues, Detour, Line, LoaderPass, MissingGradients, Route, Tally, UnreadFile
from nbdist._protocol.facts import Arguments, Failure, Frame
from support import table
from support.evidence import busy, collective, dead, exited, failed, finished, idle, line, recv, send, stopped, waiting

COLUMNS = ("views", "says", "avoids")
HERE = line(5, "dist.all_reduce(t)")
OUT_OF_MEMORY = (Line("In[1], line 2, in load", ""),)


def check(kind, views, says, avoids):
    finding = judge(views)
    advice = "\n".join(advise(finding, views))
    assert finding.kind == kind
    assert [words for words in says if words not in advice] == [], advice
    assert [words for words in avoids if words in advice] == [], advice


def route(*detours, is_in_loop=False):
    """Clues on the way to the first operation. Each detour is its kind and its source."""
    found = tuple(Detour(kind, Line("In[1], line 4", text)) for kind, text in detours)
    return {("world", 1): Route(found, is_in_loop)}


def alone(op=None, own=None, theirs=None, **fields):
    """Rank 0 waits in an operation, and rank 1 has finished. `own` and `theirs` are the fields of their clues."""
    op = op or collective(site=HERE, **fields)
    return [waiting(0, op, clues=Clues(**own or {})), finished(1, clues=Clues(**theirs or {}))]


@table(
    COLUMNS,
    {
        "no clue": (alone(), ["must call all_reduce"], ["Possible"]),
        "left out of the cell": ([waiting(0, collective()), idle(1)], ["%%distributed"], []),
        "left out of FSDP": ([waiting(0, collective(issuer=facts.FSDP)), idle(1)], ["%%distributed", "FSDP"], []),
        "exited": ([waiting(0, collective()), exited(1)], ["may exit only"], []),
        "new_group": (alone(name="new_group"), ["does not belong"], []),
        "init_process_group": (alone(name="init_process_group"), ["or on none"], ["new_group"]),
        "recv": (alone(recv(0, 1)), ["no matching send"], ["backward"]),
        "recv of a gradient": (
            [waiting(0, recv(0, 1), stack=(HERE, Frame("torch/_tensor.py", 9, "backward", user=False))), finished(1)],
            ["sends no gradient back"],
            [],
        ),
        "send": (alone(send(0, 1)), ["no matching recv"], []),
        "a stage's message": (alone(recv(0, 1, issuer=facts.PIPELINE)), ["Every stage"], ["no matching"]),
        "NCCL's first batch": (alone(name="batch_isend_irecv", channel="world/connect"), ["first use"], []),
        "join": (alone(issuer=facts.DDP_JOIN), ["must enter"], []),
        "wrapping": (alone(issuer=facts.DDP_SETUP), ["Wrapping"], []),
        "a backward pass": (alone(issuer=facts.DDP_GRADIENTS), ["equally many"], []),
        "buffers": (alone(issuer=facts.DDP_BUFFERS), ["model.module(x)"], []),
        "full_tensor": (alone(issuer=facts.FULL_TENSOR), ["full_tensor()"], []),
        "checkpoint": (alone(issuer=facts.CHECKPOINT), ["checkpoint is collective"], []),
        "DTensor": (alone(issuer=facts.DTENSOR), ["its mesh"], []),
        "graph": (alone(issuer=facts.GRAPH), ["replay"], []),
    },
)
def test_a_missing_operation_gets_the_rule_of_whoever_issued_it(views, says, avoids):
    check("missing", views, says, avoids)


def reached(*detours, **fields):
    return alone(own={"routes": route(*detours, **fields)})


@table(
    COLUMNS,
    {
        "a test of the rank": (reached(("branch", "if rank == 0")), ["under `if rank == 0`"], ["Possible"]),
        "is_main": (reached(("branch", "if accelerator.is_main_process")), ["tests the rank"], ["Possible"]),
        "a return by rank": (reached(("return", "if local_rank")), ["Probably", "returned early"], []),
        "a test of the data": (reached(("branch", "if loss > 1")), ["Possible cause:", "a flag"], ["tests the rank"]),
        "a word that holds `main`": (reached(("branch", "if remaining")), ["Possible"], ["tests the rank"]),
        "a test for running distributed": (reached(("branch", "if local_rank != -1")), [], ["tests the rank"]),
        "a handler": (reached(("except", "except RankError")), ["caught an error"], ["tests the rank"]),
        "a loop": (reached(is_in_loop=True), ["loop is longer"], ["a flag"]),
        "a break in a loop": (reached(("break", "if done"), is_in_loop=True), ["causes:", "`if done`"], []),
        "a subgroup's own test, which its other member passed too": (
            alone(
                group="pair",
                own={"routes": route(("branch", "if rank < 2"))},
                theirs={"tallies": (Tally("world", "all_reduce", Line(HERE.place, ""), 1, 1),)},
            ),
            [],
            ["tests the rank"],
        ),
    },
)
def test_the_source_names_a_cause_only_where_it_tests_the_rank(views, says, avoids):
    check("missing", views, says, avoids)


def one_pass(batches, backward_passes, ending=""):
    return LoaderPass(batches, ending == "exhausted", backward_passes, ending == "abandoned")


def loaded(own, *theirs, detours=(), **fields):
    clues = {"passes": (own,), "routes": route(*detours)}
    return alone(own=clues, theirs={"passes": theirs}, **{"issuer": facts.DDP_GRADIENTS, **fields})


def tallies(**counts):
    """How often `here` and `earlier` have issued an all_reduce."""
    places = {"earlier": "In[1], line 2", "here": HERE.place, "other": "In[1], line 9"}
    return {
        "tallies": tuple(Tally("world", "all_reduce", Line(places[name], name), counts[name], 1) for name in counts)
    }


SHORT = one_pass(2, 2, "exhausted")
PROVEN = ["ran out", "skipped a step", "left the loop early"]


@table(
    COLUMNS,
    {
        "uneven loaders": (loaded(one_pass(3, 3), SHORT), ["after 2 batches", "at least 3", "join()"], ["Possible"]),
        "uneven, with the user's collective": (loaded(one_pass(3, 3), SHORT, issuer=""), ["ran out"], ["join"]),
        "uneven, in an evaluation": (
            loaded(one_pass(3, 0), one_pass(9, 9, "exhausted"), one_pass(1, 0, "exhausted"), issuer=""),
            ["after 1 batch,"],
            ["join"],
        ),
        "uneven, and the GPU's rank has run on": (
            loaded(one_pass(3, 3, "exhausted"), SHORT, on_stream=True),
            ["gave 3"],
            ["at least"],
        ),
        "a skipped batch": (
            loaded(one_pass(3, 3), one_pass(3, 2, "exhausted"), detours=[("continue", "if bad")]),
            ["skipped a step", "2 backward passes", "`if bad`"],
            ["uneven"],
        ),
        "an early stop": (
            loaded(one_pass(2, 2), one_pass(1, 1, "abandoned"), detours=[("break", "if good")]),
            ["left the loop early", "`if good`"],
            ["uneven"],
        ),
        "equal loaders": (loaded(one_pass(2, 2), SHORT), [], PROVEN),
        "uneven loaders that are over": (loaded(one_pass(3, 3, "exhausted"), SHORT), [], PROVEN),
        "an evaluation on the other rank": (loaded(one_pass(3, 3), one_pass(1, 0, "exhausted")), [], PROVEN),
        "gradients that accumulate": (loaded(one_pass(4, 2), one_pass(4, 1, "exhausted")), [], PROVEN),
        "a caught out-of-memory error": (alone(theirs={"out_of_memory": OUT_OF_MEMORY}), ["Rank 1 caught", "load"], []),
        "a search for the batch size on every rank": (
            alone(own={"out_of_memory": OUT_OF_MEMORY}, theirs={"out_of_memory": OUT_OF_MEMORY}),
            [],
            ["OutOfMemoryError"],
        ),
        "clues from an earlier cell": (
            [waiting(0, collective(size=3)), idle(1, clues=Clues(out_of_memory=OUT_OF_MEMORY)), finished(2)],
            [],
            ["OutOfMemoryError"],
        ),
        "an extra call before": (
            alone(own=tallies(earlier=1, here=1), theirs=tallies(here=1)),
            ["`earlier`", "once, and rank 1 never", "Remove the extra"],
            [],
        ),
        "the awaited call is the extra one": (alone(own=tallies(here=2), theirs=tallies(here=1)), [], ["Remove"]),
        "different roles": (alone(own=tallies(earlier=1, here=1), theirs=tallies(other=1, here=1)), [], ["Remove"]),
    },
)
def test_counts_prove_a_cause_or_say_nothing(views, says, avoids):
    check("missing", views, says, avoids)


def disagreeing(first, second, *clues):
    """The second operation was refused. Each is an Op, or the fields of an all_reduce at one line."""
    ops = [collective(**{"site": HERE, **each}) if isinstance(each, dict) else each for each in (first, second)]
    ops[1] = replace(ops[1], signature=1, refused=True)
    clues = [*clues, Clues(), Clues()]
    return [waiting(rank, op, clues=clues[rank]) for rank, op in enumerate(ops)]


def passing(name="all_reduce", **difference):
    usual = Arguments("float32", ((2,),))
    return disagreeing({"name": name, "arguments": usual}, {"name": name, "arguments": replace(usual, **difference)})


BARRIER = {"name": "barrier", "site": line(8, "dist.barrier()")}
BY_RANK = Clues(routes=route(("branch", "if rank == 0")))


@table(
    COLUMNS,
    {
        "dtypes": (passing(dtype="int32"), ["same dtype"], []),
        "sizes": (passing(shapes=((3,),)), ["number of elements"], ["all_gather_object"]),
        "sizes in a gather": (passing("all_gather", shapes=((3,),)), ["all_gather_object"], []),
        "layouts": (passing(contiguous=False), [".contiguous()"], []),
        "reductions": (passing(reduction="MAX"), ["`op=`"], []),
        "roots": (passing(root=1), ["same root"], []),
        "devices": (passing(device="cuda"), ["kind of device"], ["NCCL"]),
        "backends": (disagreeing({}, {"on_stream": True}), ["NCCL carries some"], []),
        "splits": (disagreeing(*[{"transfers": ((1, 2), (1, 1))}] * 2), ["split sizes"], []),
        "messages": (disagreeing(send(0, 1), recv(1, 0)), ["receiver's tensor"], []),
        "operations": (disagreeing({}, BARRIER), ["same order"], ["tests the rank"]),
        "one under a test of the rank": (disagreeing({}, BARRIER, BY_RANK), ["under `if rank == 0`"], []),
        "each under a test of the rank": (
            disagreeing({}, {"site": line(8), "arguments": Arguments("int32")}, BY_RANK, BY_RANK),
            ["same dtype"],
            ["tests the rank"],
        ),
        "uneven loaders, then a barrier": (
            disagreeing({}, BARRIER, Clues(passes=(one_pass(3, 3),)), Clues(passes=(SHORT,))),
            ["rank 1 ran out"],
            ["same order"],
        ),
        "models": (disagreeing(*[{"issuer": facts.DDP_SETUP}] * 2), ["different models"], []),
        "gradients": (disagreeing(*[{"issuer": facts.DDP_GRADIENTS}] * 2), ["different gradients"], []),
        "a collective under join": (disagreeing({}, {"issuer": facts.DDP_JOIN}), ["Under `join()`"], []),
        "buffers against a barrier": (disagreeing({"issuer": facts.DDP_BUFFERS}, BARRIER), ["model.module(x)"], []),
        "FSDP's modules": (
            disagreeing({"issuer": facts.FSDP, "description": "for stem"}, {"issuer": facts.FSDP}),
            ["rank 0 for stem, rank 1 for the root module"],
            [],
        ),
        "one module of FSDP's": (disagreeing(*[{"issuer": facts.FSDP}] * 2), ["FSDP gathers"], ["different modules"]),
    },
)
def test_a_mismatch_names_what_differs(views, says, avoids):
    check("mismatch", views, says, avoids)


def cycle(first, second):
    return [waiting(0, first), waiting(1, second)]


@table(
    COLUMNS,
    {
        "both receive": (cycle(recv(0, 1), recv(1, 0)), ["calls recv first"], ["NCCL"]),
        "both send": (cycle(send(0, 1), send(1, 0)), ["calls send first"], ["NCCL"]),
        "tags": (cycle(send(0, 1, tag=1), recv(1, 0, tag=2)), ["Check the tags"], []),
        "on NCCL": (cycle(send(0, 1, on_stream=True), send(1, 0, on_stream=True)), ["NCCL runs"], []),
        "one side in a batch": (cycle(send(0, 1, channel="world/pairs/0"), recv(1, 0)), ["Batch both sides"], []),
        "groups": (cycle(collective(channel="a"), collective(channel="b")), ["different orders"], []),
        "new_group": (cycle(collective("new_group", channel="new"), collective()), ["call new_group"], []),
        "NCCL's first batch": (
            cycle(collective("batch_isend_irecv", channel="world/connect"), collective()),
            ["first use"],
            [],
        ),
    },
)
def test_a_deadlock_names_the_order_to_change(views, says, avoids):
    check("deadlock", views, says, avoids)


@table(
    COLUMNS,
    {
        "a slow rank": ([waiting(0, collective()), busy(1)], [], ["stopped", "may still", "transport"]),
        "a stopped rank": ([waiting(0, collective()), stopped(1)], ["kill -CONT", "%dist_restart 1"], []),
        "a thread": ([waiting(0, collective()), finished(1, agents=("a timer",))], ["a timer may still"], []),
        "all have posted": (cycle(collective(), collective()), ["transport"], ["GPU"]),
        "all have posted, on GPUs": (cycle(*[collective(on_stream=True)] * 2), ["a GPU is still busy"], []),
    },
)
def test_a_wait_says_what_may_end_it(views, says, avoids):
    check("waiting", views, says, avoids)


def test_only_a_time_out_advises_a_longer_one():
    assert "--timeout" in advise(Finding("timeout"), [busy(0)])[0]
    assert advise(Finding("interrupted"), [busy(0)]) == []


def unreduced(*missing, **clues):
    clues = Clues(missing_gradients=missing, **clues)
    return [failed(0, "Expected to have finished reduction", half_reduced=True, clues=clues)]


def no_gradient(cause="", operation="", source="", count=1):
    lines = (Line("In[1], line 3", source),) if source else ()
    return unreduced(MissingGradients(("stem.weight",), count, cause, operation, lines))


def ready_twice(*frames, **clues):
    failure = Failure("RuntimeError", "Expected to mark a variable ready only once", frames)
    return [failed(0, failure, clues=Clues(**clues))]


ON_PURPOSE = "only if the step skips them"


@table(
    COLUMNS,
    {
        "unused": (no_gradient(count=3), ["`stem.weight` and 2 more", ON_PURPOSE], ["cut at"]),
        "detached": (no_gradient(source="x.detach()"), ["may be cut at `x.detach()`"], []),
        "frozen": (no_gradient("frozen"), ["frozen after"], [ON_PURPOSE]),
        "a checkpoint": (no_gradient("checkpoint"), ["use_reentrant=False"], [ON_PURPOSE]),
        "a gather": (no_gradient("operation", "all_gather", "gather(x)"), ["nn.functional"], [ON_PURPOSE]),
        "a send": (no_gradient("operation", "send", "send(x)"), ["pipelining"], ["nn.functional"]),
        "no names": (unreduced(), ["some parameters", ON_PURPOSE], []),
        "a backward pass that ran out of memory": (unreduced(out_of_memory=OUT_OF_MEMORY), ["caught"], [ON_PURPOSE]),
        "another error in mid-backward": ([failed(0, half_reduced=True)], [], ["gradient"]),
        "ready twice": (ready_twice(parameter="bias"), ["`bias`", "Possible causes"], ["use_reentrant"]),
        "ready twice, by a checkpoint": (ready_twice(has_reentrant_checkpoint=True), ["use_reentrant"], ["Possible"]),
        "ready twice, inside a checkpoint": (ready_twice(Frame("checkpoint.py", 1, "backward")), ["use_reentrant"], []),
        "different models": ([failed(0, "DDP expects same model", clues=Clues(parameter="w"))], ["`w` differs"], []),
    },
)
def test_ddps_errors_name_the_parameter_and_the_cause(views, says, avoids):
    check("error", views, says, avoids)


def unread(was_missing, written_after, peer):
    return [peer, failed(1, clues=Clues(file=UnreadFile("a.pt", was_missing, written_after)))]


@table(
    COLUMNS,
    {
        "a closed connection": ([failed(0, "Connection closed by peer")], ["seldom the network"], []),
        "a limit": ([failed(0, "Resource temporarily unavailable")], ["ulimit -u"], []),
        "a port": ([failed(0, "Address already in use")], ["the same port"], []),
        "descriptors": ([failed(0, "Too many open files")], ["ulimit -n"], []),
        "a full disk": ([failed(0, "No space left on device")], ["/dev/shm"], []),
        "a full GPU": ([failed(0, "CUDA out of memory")], ["freed"], ["%dist_restart"]),
        "a spoiled context": ([failed(0), failed(1, "device-side assert")], ["%dist_restart 1."], []),
        "a casualty's message": (
            [failed(0), failed(1, Failure("RuntimeError", "Connection closed by peer", induced="peer"))],
            [],
            ["network"],
        ),
        "a file that came later": (unread(True, 1.5, finished(0)), ["did not exist yet", "1.5 s", "barrier"], []),
        "a half-written file": (unread(False, 0.01, finished(0)), ["still being written", "a moment"], []),
        "a file that may yet come": (unread(True, None, busy(0)), ["still at work", "barrier"], []),
        "a file that nobody writes": (unread(True, None, waiting(0, collective())), [], ["a.pt"]),
        "a file that no rank could read": (unread(True, 1.5, failed(0)), [], ["a.pt"]),
    },
)
def test_an_error_is_translated_where_it_misleads(views, says, avoids):
    check("error", views, says, avoids)


@table(
    COLUMNS,
    {
        "the out-of-memory killer": ([dead(0, out_of_memory=True)], ["out-of-memory killer"], ["Another process"]),
        "any other SIGKILL": ([dead(0)], ["Another process"], ["memory"]),
        "an exit": ([dead(0, "exited with status 3")], [], ["SIGKILL"]),
        "an oversized message": ([dead(0, "aborted", last_words=OVERSIZED_MESSAGE)], ["larger tensor"], []),
    },
)
def test_a_death_is_explained_only_on_evidence(views, says, avoids):
    check("died", views, says, avoids)


def in_a_framework(own=(), theirs=(), lines=(2, 3)):
    """Two ranks disagree inside one call in the user's loop. `own` and `theirs` are their loaders' passes."""
    ops = collective("barrier", site=HERE), collective("broadcast", site=HERE, signature=1, refused=True)
    return [
        waiting(
            rank,
            ops[rank],
            stack=(HERE, Frame("fit_loop.py", lines[rank], "run", user=False)),
            clues=Clues(passes=passes, routes=route(is_in_loop=True)),
        )
        for rank, passes in enumerate([own, theirs])
    ]


def counted_pass(batches, length):
    """A pass as Lightning makes it, without a request for the batch after the last."""
    return (LoaderPass(batches, False, batches, False, length),)


@table(
    COLUMNS,
    {
        "no loader": (in_a_framework(), ["in `run` (fit_loop.py)"], ["uneven", "loop is longer"]),
        "equal loaders": (in_a_framework(counted_pass(4, 4), counted_pass(4, 4)), ["`run`"], ["uneven", "Sampler"]),
        "one has run out": (in_a_framework(counted_pass(4, 4), counted_pass(4, 5)), ["rank 0 ran out", "has 5"], []),
        "the other has gone on": (in_a_framework(counted_pass(4, 4), counted_pass(5, 5)), ["uneven"], ["early"]),
        "far from their ends": (in_a_framework(counted_pass(2, 4), counted_pass(2, 5)), ["`run`"], ["uneven"]),
        "counts that show nothing uneven": (
            in_a_framework(counted_pass(4, 4), counted_pass(4, 4), lines=(2, 2)),
            ["loop is longer"],
            ["uneven"],
        ),
    },
)
def test_inside_a_framework_batches_are_called_uneven_only_on_evidence(views, says, avoids):
    check("mismatch", views, says, avoids)
