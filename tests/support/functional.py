"""A cell that compares the guard's shortcut for functional collectives with torch's own kernels, on any backend."""

AS_THROUGH_THE_DISPATCHER = """
import contextlib, itertools
from torch.utils._python_dispatch import TorchDispatchMode
F, name = torch.ops._c10d_functional, dist.group.WORLD.group_name

class Listing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

def dispatched(operator, *arguments):
    return operator._op.original(*arguments)

def direct(operator, *arguments):
    return operator(*arguments)

calls = [
    (F.all_reduce, "sum"), (F.all_reduce.default, "max"), (F.all_reduce_.default, "sum"),
    (F.all_gather_into_tensor.default, world_size), (F.reduce_scatter_tensor, "sum", world_size),
    (F.reduce_scatter_tensor.default, "min", world_size),
]
torch.manual_seed(rank)
registered = torch._C._distributed_c10d._get_work_registry_size()
whole = torch.randn(2 * world_size + 1, 3).to(device)
for (operator, *others), tensor in itertools.product(calls, (whole[1:], whole[1:].long())):
    results = []
    for way in (dispatched, direct, direct if rank else dispatched):
        given = tensor.clone()
        output = way(F.wait_tensor, way(operator, given, *others, name))
        results.append((output.tolist(), output.dtype, output.stride(), output is given, given.tolist()))
    assert results[0] == results[1] == results[2], operator
assert torch._C._distributed_c10d._get_work_registry_size() == registered

# What is not plain is left to torch.
for tensor in (whole.t(), whole[0, 0]):
    assert F.wait_tensor(F.all_reduce(tensor, "sum", name)).shape == tensor.shape
seen = []
with Listing():
    F.wait_tensor(F.all_reduce(whole, "sum", name))
assert seen[0] == F.all_reduce.default and seen[-1] == F.wait_tensor.default, seen
assert F.wait_tensor(F.all_reduce(whole.clone().requires_grad_(), "sum", name)).grad_fn
scripted = torch.jit.CompilationUnit("def wait(x):\\n    return torch.ops._c10d_functional.wait_tensor(x)\\n")
assert scripted.wait(F.all_reduce(torch.ones(1, device=device), "sum", name)).item() == world_size
assert hash(F.all_reduce.default) == hash(F.all_reduce.default._op.original)
"""
