"""Plausible wrong answers to the course's exercises, by lesson. Each is the lesson's solution with one edit."""

from typing import NamedTuple


class Wrong(NamedTuple):
    right: str
    """Code of the solution."""
    wrong: str
    """What takes its place."""
    feedback: str
    """Words that the check must say."""
    raises: bool = False
    """The check ends with a report, which has those words, and not with a verdict."""


_MAX = "dist.all_reduce(worst, op=dist.ReduceOp.MAX)"
_WEIGHT = "len(x) / mean_over_ranks(torch.tensor(float(len(x)), device=device))"
_STOP = "return total.item() / world_size < 0.1"
_BROADCAST = "dist.broadcast(data, src=rank - local_rank, group=within)"
_SET_EPOCH = "loader.sampler.set_epoch(epoch)"
_SUM_OF_SQUARES = "dist.all_reduce(squares)\n    norm = squares.sqrt()"
_ROWWISE = 'plan |= {name: RowwiseParallel() for name in ("out", "down")}'
_LAYOUTS = "from torch.distributed.tensor import Replicate, Shard\n"
_LARGEST = "dist.all_reduce(largest, op=dist.ReduceOp.MAX)"
_SHARES = "dist.all_reduce(counts)\n    return counts / counts.sum()"
_PIPELINE = "for x in batch.chunk(4):"
_SHIFT = "following = shift(tokens[:, :1], -1)"
_MESH_NORM = "all_reduced(split.square().sum(), tensor_group)"


def _instead(first_line: str, body: str, feedback: str) -> Wrong:
    """Return an answer with a body of its own, which returns before the solution's first line."""
    return Wrong(first_line, "\n    ".join([*body.split("; "), first_line]), feedback)


WRONG_ANSWERS = {
    1: {
        "reduce to rank 0": Wrong(_MAX, "dist.reduce(worst, 0, op=dist.ReduceOp.MAX)", "right only on rank 0"),
        "reduce to rank 1": Wrong(_MAX, "dist.reduce(worst, 1, op=dist.ReduceOp.MAX)", "right only on rank 1"),
        "rank 0's value": Wrong(_MAX, "dist.broadcast(worst, 0)", "On ranks 0-1"),
        "rank 1's value": Wrong(_MAX, "dist.broadcast(worst, 1)", "but should be 2"),
        "a fixed index": _instead(
            _MAX, "dist.all_reduce(errors, dist.ReduceOp.MAX); return errors[1]", "but should be 2"
        ),
        "a sum": Wrong(_MAX, "dist.all_reduce(worst)", "but should be 2"),
    },
    2: {
        "only the first half": Wrong("torch.cat(sums)", "my_sum", "has the shape [3], but should have [12]"),
        "gathering the pieces": Wrong("(sums, my_sum)", "(sums, pieces[rank])", "On ranks 0-3"),
        "a mean": Wrong("torch.cat(sums)", "torch.cat(sums) / world_size", "0.25 times"),
        "a piece of one number": Wrong("torch.cat(sums)", "torch.stack([s[0] for s in sums])", "should have [12]"),
        "gathering everything": _instead(
            "pieces = list",
            "copies = [torch.empty_like(tensor) for _ in range(world_size)]; "
            "dist.all_gather(copies, tensor); return sum(copies)",
            "all_gather held 48 numbers",
        ),
        "scattering whole copies": _instead(
            "pieces = list",
            "total = torch.empty_like(tensor); dist.reduce_scatter(total, [tensor] * world_size); return total",
            "reduce_scatter held 48 numbers",
        ),
        "torch's own": Wrong(
            "    pieces =", "    dist.all_reduce(tensor)\n    return tensor\n    pieces =", "1 all_reduce"
        ),
    },
    3: {
        "the share of the batch": Wrong(_WEIGHT, "len(x) / 64", "0.5 times"),
        "a fixed size of batch": Wrong(_WEIGHT, "len(x) / 32", "Trial 2 of"),
        "fixed weights": Wrong(_WEIGHT, "1.75 if rank == 0 else 0.25", "Trial 2 of"),
        "the inverse": Wrong(_WEIGHT, f"1 / ({_WEIGHT})", "Trial 1 of"),
    },
    4: {
        "the attention alone": Wrong(
            _ROWWISE, 'plan["out"] = RowwiseParallel()\ndel plan["up"]', "MB in the blocks' matrices"
        ),
        "gathering before `out`": Wrong(
            _ROWWISE,
            _LAYOUTS + 'plan["down"] = RowwiseParallel()\n'
            'plan["out"] = ColwiseParallel(input_layouts=Shard(-1), output_layouts=Replicate())',
            "all_gather. The exercise allows 4 all_reduce",
        ),
        "every layer row-wise": Wrong(
            _ROWWISE,
            _LAYOUTS + 'plan = {name: RowwiseParallel(input_layouts=Replicate()) for name in [*plan, "out", "down"]}',
            "took 12 all_reduce",
        ),
    },
    5: {
        "no microbatches": Wrong("batch.chunk(4)", "[batch]", "`microbatches` is 1, but should be 4"),
        "sending the input on": Wrong("dist.send(outputs[-1]", "dist.send(x", "right only on ranks 0-1"),
        "the last microbatch alone": Wrong("torch.cat(outputs)", "outputs[-1]", "should have [8, 16]"),
        "microbatches of one row": Wrong("batch.chunk(4)", "batch.split(1)", "`microbatches` is 8"),
        "microbatches of two rows": Wrong("batch.chunk(4)", "batch.split(2)", "`microbatches` is 6"),
        "one message": _instead(
            _PIPELINE,
            "batch = batch if is_first else receive(batch, rank - 1); "
            "output = torch.cat([stage(x) for x in batch.chunk(4)]); "
            "return output if is_last else dist.send(output, rank + 1)",
            "'recv stage stage stage stage send'",
        ),
        "sending only at the end": Wrong(
            "        if not is_last:\n            dist.send(outputs[-1]",
            "    for output in outputs:\n        if not is_last:\n            dist.send(output",
            "'stage stage stage stage send send send send'",
        ),
        "a buffer of one row": Wrong(
            "receive(x,", "receive(torch.empty(1, WIDTH, device=device),", "disagree on message", raises=True
        ),
        "outputs on every rank": Wrong(" if is_last else None", "", "should be None"),
    },
    6: {
        "reduce to rank 0": Wrong("dist.all_reduce(total)", "dist.reduce(total, 0)", "On ranks 1-2"),
        "reduce to rank 2": Wrong("dist.all_reduce(total)", "dist.reduce(total, 2)", "On rank 1"),
        "a majority vote": Wrong(
            f"loss.clone()\n    dist.all_reduce(total)\n    {_STOP}",
            "(loss < 0.1).float()\n    dist.all_reduce(total)\n    return total.item() > world_size / 2",
            "is True, but should be False",
        ),
        "the worst loss": Wrong(
            f"(total)\n    {_STOP}", "(total, dist.ReduceOp.MAX)\n    return total.item() < 0.1", "should be True"
        ),
        "a sum": Wrong(" / world_size", "", "is False, but should be True"),
        "dividing twice": Wrong("loss.clone()", "loss / world_size", "is True, but should be False"),
        "a threshold that is a little low": Wrong("< 0.1", "< 0.09", "is False, but should be True"),
        "reducing in place": Wrong("loss.clone()", "loss", "changed its input"),
        "rank 0 decides": Wrong(
            "dist.all_reduce(total)", "total *= world_size\n    dist.broadcast(total, 0)", "Trial 2"
        ),
    },
    7: {
        "one source for all hosts": Wrong(_BROADCAST, "dist.broadcast(data, src=0)", "right only on ranks 0-1"),
        "the wrong group": Wrong(_BROADCAST, "dist.broadcast(data, local_rank, group=across)", "right only on rank 0"),
        "a sum": Wrong(_BROADCAST, "dist.all_reduce(data, group=within)", "On ranks 0-1"),
        "over the network": Wrong(
            _BROADCAST,
            "parts = [torch.empty_like(data) for _ in range(world_size)]\n"
            "    dist.all_gather(parts, data)\n    data = parts[rank - local_rank]",
            "allows 1 broadcast",
        ),
    },
    8: {
        "an epoch for each rank": Wrong(_SET_EPOCH, "loader.sampler.set_epoch(epoch + rank)", "seen once"),
        "torch's seed": Wrong(_SET_EPOCH, "torch.manual_seed(epoch)", "other samples"),
        "two orders in turn": Wrong("set_epoch(epoch)", "set_epoch(epoch % 2)", "other samples"),
        "shuffling the batches": _instead(
            _SET_EPOCH,
            "import random; batches = list(loader); random.Random(epoch).shuffle(batches); return batches",
            "other samples",
        ),
        "counting the calls": Wrong(_SET_EPOCH, "loader.sampler.set_epoch(loader.sampler.epoch + 1)", "same order"),
        "no sampler": Wrong(
            _SET_EPOCH, "torch.manual_seed(epoch)\n    loader = DataLoader(dataset, 8, shuffle=True)", "seen once"
        ),
    },
    9: {
        "a generator left rewound": Wrong("generator.set_rng_state(present_state)", "", "next random number"),
        "the state after the pass": Wrong(
            "ctx.state = generator.get_rng_state()\n        ctx.save_for_backward(x)\n        return block(x)",
            "ctx.save_for_backward(x)\n        output = block(x)\n"
            "        ctx.state = generator.get_rng_state()\n        return output",
            "gradient of the input",
        ),
        "restoring the state after the forward pass": Wrong(
            "        return block(x)\n\n    @staticmethod\n    def backward(ctx, gradient):\n",
            "        output = block(x)\n        RecomputeWithDropout.after = generator.get_rng_state()\n"
            "        return output\n\n    @staticmethod\n    def backward(ctx, gradient):\n"
            "        generator.set_rng_state(RecomputeWithDropout.after)\n",
            "next random number",
        ),
        "one state for all blocks": Wrong("ctx.state", "RecomputeWithDropout.state", "gradient of the input"),
        "no dropout the second time": Wrong("ctx.block(x)", "ctx.block.eval()(x)", "gradient of the input"),
    },
    10: {
        "a sum": Wrong("bucket /= world_size", "", "2 times"),
        "not in place": Wrong("gradient.copy_(piece.view_as(gradient))", "gradient = piece", "item 0 of the result"),
        "adding the mean": Wrong("gradient.copy_(", "gradient.add_(", "item 0 of the result"),
        "rank 0's gradients": Wrong(
            "dist.all_reduce(bucket)\n    bucket /= world_size", "dist.broadcast(bucket, 0)", "On ranks 0-1"
        ),
    },
    11: {
        "a sum of norms": Wrong(_SUM_OF_SQUARES, "norm = squares.sqrt()\n    dist.all_reduce(norm)", "times what"),
        "a mean of squares": Wrong("squares.sqrt()", "(squares / world_size).sqrt()", "1.414 times"),
        "the largest norm": Wrong("all_reduce(squares)", "all_reduce(squares, dist.ReduceOp.MAX)", "times what"),
        "scaling up as well": Wrong(".clamp(max=1)", "", "Trial 3 of"),
        "comparing the squares with the limit": _instead(
            "norm = squares.sqrt()",
            "return my_slices if squares <= limit else [each * limit / squares.sqrt() for each in my_slices]",
            "1.2 times",
        ),
        "gathering by a padded sum": Wrong(
            "dist.all_reduce(squares)",
            "padded = torch.zeros(world_size, 11, device=device)\n    padded[rank] = torch.cat(my_slices)\n"
            "    dist.all_reduce(padded)\n    squares = padded.square().sum()",
            "held 22 numbers",
        ),
    },
    12: {
        "each rank's own maximum": Wrong(_LARGEST, "", "Trial 1 of"),
        "no maximum": Wrong(_LARGEST, "largest.zero_()", "[inf, -inf, "),
        "a sum of the maxima": Wrong(_LARGEST, "dist.all_reduce(largest)", "inf"),
        "one maximum for all tokens": Wrong("logits.amax(dim=1)", "logits.max().repeat(len(logits))", "-inf"),
        "doubles in place of a maximum": _instead(
            _LARGEST, "total = logits.double().exp().sum(1); dist.all_reduce(total); return total.log()", "[inf, -inf, "
        ),
        "gathering by a padded sum": _instead(
            _LARGEST,
            "padded = logits.new_zeros(world_size, *logits.shape); padded[rank] = logits; "
            "dist.all_reduce(padded); return padded.logsumexp((0, 2))",
            "held 30 numbers",
        ),
        "subtracting in place": Wrong("(logits - largest.unsqueeze(1))", "logits.sub_(largest[:, None])", "its input"),
        "a maximum that is not added back": Wrong("largest + total", "total", "Trial 1 of"),
    },
    13: {
        "the wrong way round": Wrong(":1], -1)", ":1], +1)", "right only on rank 3"),
        "the last token": Wrong("tokens[:, :1]", "tokens[:, -1:]", "right only on rank 3"),
        "a target for the very last": Wrong("following.fill_(-100)", "pass", "right only on ranks 0-2"),
        "overwriting the first token": Wrong(
            "return torch.cat([tokens[:, 1:], following], dim=1)",
            "tokens[:, :1] = following\n    return tokens.roll(-1, 1)",
            "changed its input",
        ),
        "the last rank stays out": Wrong(
            _SHIFT,
            f"{_SHIFT} if rank < world_size - 1 else tokens[:, :1].clone()",
            "the checker's own all_gather",
            raises=True,
        ),
        "no target at any seam": Wrong("rank == world_size - 1", "True", "right only on rank 3"),
    },
    14: {
        "a mean of shares": Wrong(
            _SHARES,
            "mine = counts / len(choice)\n    dist.all_reduce(mine)\n    return mine / world_size",
            "Trial 2 of",
        ),
        "equally many tokens": Wrong("counts.sum()", "(world_size * len(choice))", "Trial 2 of"),
        "over this rank's tokens": Wrong("counts.sum()", "len(choice)", "4 times"),
        "reduce": Wrong("dist.all_reduce(counts)", "dist.reduce(counts, 0)", "right only on rank 0"),
    },
    15: {
        "all ranks": Wrong("sum(), tensor_group", "sum(), None", "On ranks 0-3"),
        "the wrong axis": Wrong("sum(), tensor_group", "sum(), data_group", "On ranks 0, 2"),
        "copies divided by the wrong axis": _instead(
            "squares =",
            "mine = split.square().sum() + copied.square().sum() / data_group.size(); "
            "return all_reduced(mine, tensor_group).sqrt()",
            "Trial 2 of",
        ),
        "slices divided by the wrong axis": Wrong(
            _MESH_NORM, "all_reduced(split.square().sum(), None) / tensor_group.size()", "Trial 2 of"
        ),
        "copies counted twice": Wrong("+ copied", "+ 2 * copied", "On ranks 0-3"),
        "a sum of norms": Wrong(
            "split.square().sum(), tensor_group)", "split.norm(), tensor_group) ** 2", "On ranks 0-3"
        ),
    },
}

# Edits that leave a solution right, as pairs of its code and what takes its place.
OTHER_RIGHT_ANSWERS = {
    5: [("dist.send(outputs[-1], dst=rank + 1)", "dist.isend(outputs[-1], dst=rank + 1).wait()")],
    9: [("ctx.block(x)", "ctx.block.forward(x)")],
    14: [("counts / counts.sum()", "(counts / counts.sum()).tolist()")],
    15: [(_MESH_NORM, "all_reduced(split.square().sum(), None) / data_group.size()")],
}
