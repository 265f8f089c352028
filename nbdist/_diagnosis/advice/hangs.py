"""Advice on operations that cannot complete, or are slow to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdist._diagnosis.advice import control_flow, ddp
from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol import facts
from nbdist._protocol.facts import Op
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.state import State

_MAX_MODULES = 4
_DDP_STEP_ISSUERS = (facts.DDP_GRADIENTS, facts.DDP_REBUILD)
_SAME_ORDER = "Every rank must call the same collectives in the same order, with the same root and reduction."
_NEW_GROUP = (
    "Every rank must call new_group for every group, in the same order and with the same ranks, "
    "also for a group that it does not belong to."
)
_FIRST_BATCH = (
    "NCCL connects a group at its first use, and that needs every member. Before a batch among only some of them, "
    "call dist.barrier() on all, or pass device_id=device to init_process_group."
)
_UNUSED_IN_BACKWARD = (
    "It is in a backward pass, which visits only what a rank's loss depends on. So a rank that has not used what it "
    "received sends no gradient back."
)
_ADVICE_BY_ISSUER = {
    facts.DDP_BUFFERS: "A DDP forward pass broadcasts the model's buffers, such as BatchNorm's, so every rank must run "
    "it. To evaluate on one rank, call `model.module(x)`.",
    facts.FULL_TENSOR: "full_tensor() gathers the shards from all ranks. Call it on every rank, and put only the use "
    "of its result under `if rank == 0`.",
    facts.CHECKPOINT: "torch.distributed.checkpoint is collective: call it on every rank, not under `if rank == 0`.",
    facts.FSDP: "FSDP gathers parameters in each forward and backward pass, so every rank must run the same sharded "
    "modules, in the same order and equally often.",
    facts.DTENSOR: "Operations on a DTensor communicate, so every rank of its mesh must run them.",
    facts.PIPELINE: "Every stage must step the schedule equally often, with the same number of micro-batches.",
    facts.GRAPH: "The graph holds a collective, so every rank must replay it, equally often.",
}


def _is_in_a_backward_pass(view: RankView) -> bool:
    stack = view.snapshot.stack if view.snapshot else ()
    return any(frame.function == "backward" and frame.file.startswith("torch/") for frame in stack)


def missing(finding: Finding, views: Sequence[RankView]) -> list[str]:
    blamed = set(finding.blame)
    if any(views[rank].has_exited for rank in blamed):
        return ["A rank may exit only after its last operation with the others."]
    rank, op = next((r, w.op) for r, w in finding.waits.items() if w.hopeless and not blamed.isdisjoint(w.absent))
    absent = [views[each] for each in finding.blame]
    if all(view.status == State.IDLE for view in absent):
        left_out = (
            f"{sentence(name_ranks(blamed))} did not run this cell, but {op.name} needs "
            f"{'it' if len(blamed) == 1 else 'them'}. Use %%distributed for a cell that communicates."
        )
        return [left_out, *filter(None, [_ADVICE_BY_ISSUER.get(op.issuer)])]
    if op.name in ("new_group", "init_process_group"):
        return [_NEW_GROUP if op.name == "new_group" else "Call init_process_group on every rank, or on none."]
    if unfinished := ddp.unfinished(absent):
        return unfinished
    if op.issuer == facts.DDP_JOIN:
        return ["Every rank must enter `with model.join()`, and stay in it until its last batch."]
    if _is_first_batch(op):
        return [_FIRST_BATCH]
    if op.issuer == facts.DDP_SETUP:
        return ["Wrapping a model in DDP is collective: do it on every rank."]
    if op.issuer not in _ADVICE_BY_ISSUER and (op.peer is not None or op.any_source):
        other = "recv" if op.name == "send" else "send"
        rule = f"This {op.name} has no matching {other}. Both sides must count the same messages, with the same tags."
        return [rule, _UNUSED_IN_BACKWARD] if _is_in_a_backward_pass(views[rank]) else [rule]
    if op.issuer == facts.PIPELINE:  # stages run different code, so comparing them shows nothing
        return [_ADVICE_BY_ISSUER[op.issuer]]
    if cause := control_flow.proven(views[rank], op, absent) or control_flow.extra_call(views[rank], op, absent):
        return cause
    if op.issuer in _DDP_STEP_ISSUERS:
        rule = "DDP averages the gradients in each backward pass, so every rank must run equally many."
    else:
        rule = _ADVICE_BY_ISSUER.get(
            op.issuer, f"Every rank of the group must call {op.issuer or op.name}, equally often."
        )
    return [rule, *(control_flow.rank_condition(views[rank], op, absent) or control_flow.possible([(views[rank], op)]))]


def mismatch(finding: Finding, views: Sequence[RankView]) -> list[str]:
    ops = list(finding.disagreement.values())
    issuers = {op.issuer for op in ops}
    if unfinished := ddp.unfinished(views):
        return unfinished
    if facts.DDP_JOIN in issuers and "" in issuers:
        return [
            "Under `join()` a rank that has run out answers only DDP's operations, and not the loop's own. "
            "Move those out of the block, or give every rank the same number of batches."
        ]
    if issuers == {facts.DDP_SETUP}:
        return [ddp.DIFFERENT_MODELS]
    hidden = [_ADVICE_BY_ISSUER[issuer] for issuer in _ADVICE_BY_ISSUER if issuer in issuers]
    if ops[0].peer is not None:
        return hidden or [
            "The receiver's tensor must have the dtype and the number of elements of the one that is sent."
        ]
    sides = _sides(finding.disagreement, views)
    pairs = [(side[0], op, others) for op, side in sides for other, others in sides if other is not op]
    for view, op, others in pairs:
        if cause := control_flow.proven(view, op, others):
            return cause
    if modules := _different_modules(finding.disagreement):
        return modules
    calls = [(side[0], op) for op, side in sides]
    conditions = [found for pair in pairs if (found := control_flow.rank_condition(*pair))]
    # Where each side is under a condition, the ranks are meant to differ, and the calls themselves are at fault.
    condition = conditions[0] if len(conditions) == 1 else []
    if not condition and (in_a_library := control_flow.inside_a_library(calls)):
        return [*(hidden or [_SAME_ORDER]), *in_a_library]
    if hidden:
        return [*hidden, *(condition or (control_flow.possible(calls) if pairs else []))]
    if issuers == {facts.DDP_GRADIENTS}:
        return ["The ranks reduce different gradients: they run different DDP models, or in a different order."]
    names = {op.name for op in ops}
    if len(names) == len(issuers) == 1 and len({op.on_stream for op in ops}) > 1:
        return ["Every rank must pass a tensor on the same kind of device: NCCL carries some, and gloo the others."]
    if len(names) == len(issuers) == len({op.site for op in ops}) == 1:
        return [_argument_fix(ops)]
    if condition:
        return [_SAME_ORDER, *condition]
    if conditions and len(names) == len(issuers) == 1:
        return [_argument_fix(ops)]
    return [_SAME_ORDER, *control_flow.possible(calls)]


def _is_first_batch(op: Op) -> bool:
    return op.channel.endswith("/connect") and op.name == "batch_isend_irecv"


def _sides(ops: Mapping[int, Op], views: Sequence[RankView]) -> list[tuple[Op, list[RankView]]]:
    """Group the ranks by the call that they made, and return the two largest groups."""
    sides: dict[object, tuple[Op, list[RankView]]] = {}
    for rank, op in sorted(ops.items()):
        sides.setdefault((op.name, op.issuer, op.site), (op, []))[1].append(views[rank])
    return sorted(sides.values(), key=lambda side: -len(side[1]))[:2]


def _different_modules(ops: Mapping[int, Op]) -> list[str]:
    modules: dict[str, list[int]] = {}
    for rank, op in sorted(ops.items()):
        modules.setdefault(op.description, []).append(rank)
    if len(modules) == 1 or any(op.issuer != facts.FSDP for op in ops.values()):
        return []
    listed = ", ".join(
        f"{name_ranks(ranks)} {description or 'for the root module'}"
        for description, ranks in list(modules.items())[:_MAX_MODULES]
    )
    return [
        f"FSDP communicates for different modules: {listed}. Each rank holds only a shard of each, so every rank "
        "must run the same sharded modules, in the same order.",
        "Where the data chooses a module, run them all on every rank, and multiply the outputs that are not "
        "needed by 0, so that the backward passes agree too.",
    ]


def _same_tensors(ops: Sequence[Op]) -> bool:
    return len({(op.arguments.dtype, op.arguments.shapes[:1]) for op in ops}) == 1 and not ops[0].transfers


def _argument_fix(ops: Sequence[Op]) -> str:
    if len({op.arguments.dtype for op in ops}) > 1:
        return "Every rank must pass the same dtype, or the bytes are misread. Convert with `.to(dtype)`."
    if ops[0].transfers:
        return "What each rank sends to another must be what that rank expects. Exchange the split sizes first."
    if len({op.arguments.contiguous for op in ops}) > 1:
        return (
            "The tensors are laid out differently in memory, so gloo would mix their elements up. Use `.contiguous()`."
        )
    if len({op.arguments.reduction for op in ops}) > 1:
        return "Every rank must pass the same `op=`, or each would combine the values in its own way."
    if len({op.arguments.root for op in ops}) > 1:
        return "Every rank must name the same root in `src=` or `dst=`, and not its own rank."
    if _same_tensors(ops):
        return "Every rank must pass a tensor on the same kind of device."
    gathers = "gather" in ops[0].name
    return "Every rank must pass the same number of elements. Pad them to one size" + (
        ", or use all_gather_object." if gathers else "."
    )


def deadlock(finding: Finding) -> list[str]:
    names = {finding.waits[rank].op.name for rank in finding.blame}
    if "new_group" in names:
        return [_NEW_GROUP]
    ops = [finding.waits[rank].op for rank in finding.blame]
    if any(map(_is_first_batch, ops)):
        return [_FIRST_BATCH]
    if names <= {"send", "recv"} and len({"/pairs/" in op.channel for op in ops}) > 1:
        return ["On NCCL, a message in batch_isend_irecv never meets one outside it. Batch both sides, or neither."]
    if names <= {"send", "recv"} and all(op.on_stream for op in ops):
        return [
            "NCCL runs the messages between two ranks in the order of their calls, even those of isend and irecv, and "
            "each waits for its peer. Let even ranks send first and odd ranks receive first, or use batch_isend_irecv."
        ]
    if names in ({"recv"}, {"send"}):
        (name,) = names
        return [
            f"Every rank on the cycle calls {name} first, and {name} waits for its peer. Let even ranks send first and "
            "odd ranks receive first, or use batch_isend_irecv."
        ]
    if names == {"send", "recv"}:
        return [
            "Each send waits for a recv with the same peer, group and tag. Check the tags, and the order of the calls."
        ]
    return ["The ranks call these operations in different orders. Use one order, on all groups, on every rank."]


def slow(finding: Finding, views: Sequence[RankView]) -> list[str]:
    advice = []
    if stopped := [view.rank for view in views if view.stopped]:
        advice.append(
            f"{sentence(name_ranks(stopped, 'was', 'were'))} stopped by a signal. Continue with `kill -CONT` "
            f"(%dist_status shows the pid), or replace with %dist_restart {','.join(map(str, stopped))}."
        )
    for view in (views[rank] for rank in finding.blame[:3]):
        if view.snapshot and view.snapshot.agents and (view.status != State.RUNNING or view.blocking):
            advice.append(f"On rank {view.rank}, {' or '.join(view.snapshot.agents[:3])} may still post the operation.")
    if finding.kind == "waiting" and not finding.blame:
        is_on_gpu = any(wait.op.on_stream for wait in finding.waits.values())
        busy = "a GPU is still busy with earlier work, or " if is_on_gpu else ""
        advice.append(
            f"Every member has posted the operation, so {busy}the transport is slow or stuck. Between hosts, check the "
            "firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. On one host, try --env NCCL_P2P_DISABLE=1; "
            "--env NCCL_DEBUG=WARN shows NCCL's own errors."
        )
    if finding.kind == "timeout":
        advice.append("Nothing proved a hang. If the work is only slow, raise --timeout or leave it out.")
    return advice
