"""Every kind of fault through NCCL."""

from support import faults


@faults.every_fault
def test_fault(nccl, fault):
    nccl.run(faults.PRELUDE + "dist.all_reduce(ones(1))")
    faults.check_fault(nccl, fault)
