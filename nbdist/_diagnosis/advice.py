"""The likely mistake behind a finding, and its fix."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbdist._diagnosis.judge import OVERSIZED_MESSAGE, Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol import facts
from nbdist._protocol.facts import Op
from nbdist._protocol.ranks import name_ranks, sentence

_UNEVEN_FIX = "Give every rank the same number (DistributedSampler), or train inside `with model.join()`."
_UNUSED = (
    "A backward pass left some parameters unused, so DDP is still waiting for their gradients. "
    "Use every parameter on every rank, or pass find_unused_parameters=True."
)
_DIFFERENT_MODELS = (
    "The ranks wrapped different models in DDP. Build the same layers with the same sizes on every rank: "
    "take sizes from the whole data set, not from the local shard."
)
_NEW_GROUP = (
    "Every rank must call new_group for every group, in the same order and with the same ranks, "
    "also for a group that it does not belong to."
)
_FIRST_BATCH = (
    "NCCL connects a group at its first use, and that needs every member. Before a batch among only some of them, "
    "call dist.barrier() on all, or pass device_id=device to init_process_group."
)
_BY_ISSUER = {
    facts.DDP_BUFFERS: "A DDP forward pass broadcasts the model's buffers, such as BatchNorm's, so every rank must run "
    "it. To evaluate on one rank, call `model.module(x)`.",
    facts.FULL_TENSOR: "full_tensor() gathers the shards from all ranks. Call it on every rank, and put only the use "
    "of its result under `if rank == 0`.",
    facts.CHECKPOINT: "torch.distributed.checkpoint is collective: call it on every rank, not under `if rank == 0`.",
    facts.FSDP: "FSDP gathers parameters in each forward and backward pass, so every rank must run the same sharded "
    "modules, in the same order and equally often. Uneven batches, or a branch that some ranks skip, break that.",
    facts.DTENSOR: "Operations on a DTensor communicate, so every rank of its mesh must run them.",
    facts.PIPELINE: "Every stage must step the schedule equally often, with the same number of micro-batches.",
    facts.GRAPH: "The graph holds a collective, so every rank must replay it, equally often.",
}
_MESSAGES = (
    (r"Expected to have finished reduction", _UNUSED),
    (r"appears not to match (sizes|strides)|DDP expects same model", _DIFFERENT_MODELS),
    (
        r"Connection (closed|reset) by peer|pair closure",
        '"Connection closed by peer" is seldom the network: another rank failed, timed out, or destroyed its group.',
    ),
    (
        r"Resource temporarily unavailable",
        '"Resource temporarily unavailable" means that a limit was reached: a store or socket timed out, too many '
        "peers connected at once, or no more processes may start (`ulimit -u`).",
    ),
    (
        r"[Aa]ddress already in use|EADDRINUSE",
        '"Address already in use": every rank runs this cell, so they all tried to open the same port. Open it on one '
        "rank, or on port 0. The process group needs no port: the pool has its own.",
    ),
    (r"Too many open files", "The rank has run out of file descriptors: close some, or raise `ulimit -n` and restart."),
    (r"No space left on device", "A disk, or /dev/shm, is full. %dist_doctor shows how much room there is."),
    (r"CUDA out of memory", "The failing frames' variables were dropped, so that their tensors are freed."),
    (
        re.escape(OVERSIZED_MESSAGE),
        "gloo aborts a rank that is sent more data than it expects: a peer passed a larger tensor.",
    ),
)
_SPOILED_CONTEXT = re.compile(r"device-side assert|illegal memory access|unspecified launch failure|misaligned address")


def advise(finding: Finding, views: Sequence[RankView]) -> list[str]:
    if finding.kind == "missing":
        return _missing(finding, views)
    if finding.kind == "mismatch" and finding.disagreement:
        return _mismatch(finding, views)
    if finding.kind == "deadlock":
        return _deadlock(finding)
    if finding.kind in ("waiting", "timeout", "interrupted", "frozen"):
        return _slow(finding, views)
    return _failures(finding, views)


def _missing(finding: Finding, views: Sequence[RankView]) -> list[str]:
    blamed = set(finding.blame)
    if any(views[rank].has_exited for rank in blamed):
        return ["A rank may exit only after its last operation with the others."]
    op = next(wait.op for wait in finding.waits.values() if wait.hopeless and not blamed.isdisjoint(wait.absent))
    absent = sentence(name_ranks(blamed))
    snapshots = [snapshot for rank in finding.blame if (snapshot := views[rank].snapshot)]
    was_in_the_loop = any(
        (o.site, o.name, o.channel) == (op.site, op.name, op.channel) for s in snapshots for o in s.recent if op.site
    )
    if all(views[rank].status == "idle" for rank in blamed):
        left_out = (
            f"{absent} did not run this cell, but {op.name} needs {'it' if len(blamed) == 1 else 'them'}. "
            "Use %%distributed for a cell that communicates."
        )
        return [left_out, *filter(None, [_BY_ISSUER.get(op.issuer)])]
    if op.name in ("new_group", "init_process_group"):
        return [_NEW_GROUP if op.name == "new_group" else "Call init_process_group on every rank, or on none."]
    if any(snapshot.half_reduced for snapshot in snapshots):
        return [_UNUSED]
    trained = any(o.issuer == facts.DDP_GRADIENTS for snapshot in snapshots for o in snapshot.recent)
    if op.issuer == facts.DDP_JOIN:
        return ["Every rank must enter `with model.join()`, and stay in it until its last batch."]
    if op.issuer in (facts.DDP_GRADIENTS, facts.DDP_REBUILD):
        return [f"{absent} ran fewer steps than the others, which usually means uneven batches.", _UNEVEN_FIX]
    if op.channel.endswith("/connect") and op.name == "batch_isend_irecv":
        return [_FIRST_BATCH]
    if op.issuer == facts.DDP_SETUP:
        return ["Wrapping a model in DDP is collective: do it on every rank."]
    if op.issuer == facts.DDP_BUFFERS and trained:
        return [_BY_ISSUER[op.issuer], f"If this is a training loop, the batches are uneven. {_UNEVEN_FIX}"]
    if op.issuer in _BY_ISSUER:
        return [_BY_ISSUER[op.issuer]]
    if op.peer is not None or op.any_source:
        other = "recv" if op.name == "send" else "send"
        return [f"This {op.name} has no matching {other}. Both sides must count the same messages, with the same tags."]
    if was_in_the_loop:
        return [
            f"{absent} left the loop early: uneven batches, or a `break` that only some ranks take.",
            "Give every rank the same number of steps, and agree on when to stop with an all_reduce of the decision.",
        ]
    return [
        f"Every rank of the group must call {op.issuer or op.name}. "
        "Is it under `if rank == 0`? Move it out of the condition."
    ]


def _mismatch(finding: Finding, views: Sequence[RankView]) -> list[str]:
    ops = list(finding.disagreement.values())
    issuers = {op.issuer for op in ops}
    if any(view.snapshot and view.snapshot.half_reduced for view in views):
        return [_UNUSED]
    if facts.DDP_SETUP in issuers and len(issuers) == 1:
        return [_DIFFERENT_MODELS]
    if hidden := [_BY_ISSUER[issuer] for issuer in _BY_ISSUER if issuer in issuers]:
        return hidden
    if issuers & {facts.DDP_GRADIENTS, facts.DDP_SETUP, facts.DDP_REBUILD, facts.DDP_JOIN}:
        if len(issuers) == 1:
            return ["The ranks reduce different gradients: they run different DDP models, or in a different order."]
        return [
            "Some ranks are still training while others have moved on, which usually means uneven batches.",
            _UNEVEN_FIX,
        ]
    if ops[0].peer is not None:
        return ["The receiver's tensor must have the dtype and the number of elements of the one that is sent."]
    if len({op.name for op in ops}) == 1 and len({op.on_stream for op in ops}) > 1:
        return ["Every rank must pass a tensor on the same kind of device: NCCL carries some, and gloo the others."]
    if len({op.name for op in ops}) > 1 or (len({op.site for op in ops}) > 1 and _same_tensors(ops)):
        return ["Every rank must call the same collectives in the same order, with the same root and reduction. "
                "Look for one under `if rank == …`, or for a loop that some ranks left early."]  # fmt: skip
    return [_argument_fix(ops)]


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
    if _same_tensors(ops):
        return "Every rank must pass the same root and reduction, and a tensor on the same kind of device."
    gathers = "gather" in ops[0].name
    return "Every rank must pass the same number of elements. Pad the last batch" + (
        ", or use all_gather_object." if gathers else "."
    )


def _deadlock(finding: Finding) -> list[str]:
    names = {finding.waits[rank].op.name for rank in finding.blame}
    if "new_group" in names:
        return [_NEW_GROUP]
    ops = [finding.waits[rank].op for rank in finding.blame]
    if any(op.channel.endswith("/connect") and op.name == "batch_isend_irecv" for op in ops):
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


def _slow(finding: Finding, views: Sequence[RankView]) -> list[str]:
    advice = []
    if stopped := [view.rank for view in views if view.stopped]:
        advice.append(
            f"{sentence(name_ranks(stopped, 'was', 'were'))} stopped by a signal. Continue with `kill -CONT` "
            f"(%dist_status shows the pid), or replace with %dist_restart {','.join(map(str, stopped))}."
        )
    for view in (views[rank] for rank in finding.blame[:3]):
        if view.snapshot and view.snapshot.agents and (view.status != "running" or view.blocking):
            advice.append(f"On rank {view.rank}, {' or '.join(view.snapshot.agents[:3])} may still post the operation.")
    if finding.kind == "waiting" and not finding.blame:
        busy = "a GPU is still busy with earlier work, or " * any(wait.op.on_stream for wait in finding.waits.values())
        advice.append(
            f"Every member has posted the operation, so {busy}the transport is slow or stuck. Between hosts, check the "
            "firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. On one host, try --env NCCL_P2P_DISABLE=1; "
            "--env NCCL_DEBUG=WARN shows NCCL's own errors."
        )
    if finding.kind == "timeout":
        advice.append("Nothing proved a hang. If the work is only slow, raise --timeout or leave it out.")
    return advice


def _failures(finding: Finding, views: Sequence[RankView]) -> list[str]:
    texts = {rank: view.failure.message for rank in finding.blame if (view := views[rank]).failure}
    deaths = {view.rank: view.death for view in views if view.death}
    everything = "\n".join({*texts.values(), *(death.last_words for death in deaths.values())})
    advice = [text for pattern, text in _MESSAGES if re.search(pattern, everything)]
    if spoiled := [rank for rank, text in texts.items() if _SPOILED_CONTEXT.search(text)]:
        advice.append(
            f"This error spoils the CUDA context: the GPU state of {name_ranks(spoiled)} is lost. "
            f"Replace with %dist_restart {','.join(map(str, spoiled))}. "
            "--env CUDA_LAUNCH_BLOCKING=1 finds the true line."
        )
    if any(death.out_of_memory for death in deaths.values()):
        advice.append(
            "The system ran out of memory, and its out-of-memory killer sent the SIGKILL. "
            "Use less memory, or fewer ranks."
        )
    elif any("SIGKILL" in death.how for death in deaths.values()):
        advice.append("Another process, or the system, sent the SIGKILL.")
    return advice
