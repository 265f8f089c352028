"""Everything that nbdist patches on a rank, and why. `nbdist doctor` prints this table, and a test holds it true."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    owner: str
    attributes: str
    """The names that are patched, with spaces between them."""
    reason: str


@dataclass(frozen=True)
class Feature:
    """Patches that are installed together or not at all."""

    name: str
    lost: str
    """What the user loses without them, as a sentence without its full stop."""
    is_promise: bool
    """A promise depends on them, so a pool says at once if they are missing. Otherwise only the doctor does."""
    patches: tuple[Patch, ...]


FEATURES = (
    Feature(
        "guard",
        lost="Hangs and mismatched operations are neither explained nor ended for you",
        is_promise=True,
        patches=(
            Patch("torch.ops.c10d", "*", "Every operation passes the dispatcher, also those of DDP's native code"),
            Patch("torch.ops._c10d_functional", "wait_tensor", "DTensor and compiled code wait here, in native code"),
            Patch(
                "torch.distributed.ProcessGroup",
                "allreduce send recv _allgather_base all_gather_single _reduce_scatter_base reduce_scatter_single"
                " alltoall_base all_to_all_single",
                "A plain call skips the dispatcher, which costs as much as the guard",
            ),
            Patch(
                "torch.distributed.ProcessGroup, NanCheckHook and FlightRecorderHook",
                "register_pre_hook register_post_hook register_abort_hook unregister_pre_hook unregister_post_hook"
                " unregister_abort_hook attach remove",
                "Once a group has a hook, no call may skip the dispatcher, and a healing must keep the hook",
            ),
            Patch(
                "torch.distributed.ProcessGroup",
                "_start_coalescing _end_coalescing",
                "NCCL launches a batch of operations as one kernel",
            ),
            Patch(
                "torch.distributed.ProcessGroup",
                "_get_backend",
                "After a healing, an old group must lead to its new backend",
            ),
            Patch("torch.distributed.Work", "wait get_future", "torch's wait cannot be interrupted, and tells nobody"),
            Patch(
                "torch.distributed.Work", "is_completed", "Where gloo cannot be severed, a polling loop must still end"
            ),
            Patch("torch._C.Future", "then wait", "A wait for an operation's future is a wait for the operation"),
            Patch("torch._C", "_collect_all", "Likewise for several futures"),
            Patch("torch.cuda.Event", "record wait synchronize", "Events order streams, and so pass a stall on"),
            Patch("torch.cuda.Stream", "synchronize", "A thread waits for the GPU here"),
            Patch(
                "torch._C",
                "_cuda_synchronize _cuda_emptyCache _accelerator_synchronizeDevice",
                "A thread waits for the whole GPU here",
            ),
            Patch("torch._C", "_cuda_setStream _accelerator_setStream", "No thread can ask for another's stream"),
            Patch("torch.cuda.Stream", "__enter__ __exit__", "These choose a stream too"),
            Patch("torch.ops.aten", "_local_scalar_dense", "item() may wait for the GPU while it holds the GIL"),
            Patch("torch.UntypedStorage", "copy_ _write_file _set_from_file", "Likewise for copies of storages"),
        ),
    ),
    Feature(
        "torch.save",
        lost="A save after a fault on NCCL may overwrite a good checkpoint, and one that loses a shard gets no warning",
        is_promise=True,
        patches=(Patch("torch", "save", "It has no hook, and must not open its file before its tensors are valid"),),
    ),
    Feature(
        "dcp.save",
        lost="A checkpoint that keeps one rank's value gets no warning",
        is_promise=False,
        patches=(Patch("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "It has no hook"),),
    ),
    Feature(
        "dcp.load",
        lost="A load that skips a part of its checkpoint gets no warning",
        is_promise=False,
        patches=(
            Patch("torch.distributed.checkpoint.DefaultLoadPlanner", "set_up_planner", "It has both sets of keys"),
        ),
    ),
    Feature(
        "functional collectives",
        lost="The operations of DTensor and compiled code take longer",
        is_promise=False,
        patches=(
            Patch(
                "The operators of torch.ops._c10d_functional that reduce, gather and wait",
                "_op",
                "A plain call from Python skips the dispatcher, whose three rounds cost more than the guard",
            ),
        ),
    ),
    Feature(
        "reads after an abort",
        lost="A value that an aborted operation has spoiled may reach your code",
        is_promise=True,
        patches=(
            Patch(
                "torch.ops.aten",
                "copy_ _local_scalar_dense equal nonzero masked_select index _unique2",
                "Only from an abort of NCCL to the next cell: these bring a GPU's values to the host",
            ),
        ),
    ),
    Feature(
        "numpy behind a collective",
        lost="A rank that calls numpy(force=True) behind a stuck collective must be restarted",
        is_promise=False,
        patches=(
            Patch("torch.Tensor", "numpy", "With force=True it waits for the GPU while it holds the GIL"),
            Patch(
                "torch._dynamo.eval_frame.OptimizeContext", "__init__", "It removes that patch, which Dynamo would see"
            ),
        ),
    ),
    Feature(
        "CUDA graphs",
        lost="A hang inside a CUDA graph is not explained, and a graph may not be safe to replay after a fault",
        is_promise=True,
        patches=(
            Patch(
                "torch.cuda.CUDAGraph", "capture_begin replay reset", "A replay runs operations without the dispatcher"
            ),
        ),
    ),
    Feature(
        "rendezvous",
        lost="init_process_group and new_group do not join the pool, so their groups are not watched or healed",
        is_promise=True,
        patches=(
            Patch(
                "torch.distributed",
                "init_process_group destroy_process_group",
                "Pasted start-up code joins the pool, whatever port it names",
            ),
            Patch("torch.distributed.rendezvous", "_rendezvous_handlers", "Likewise for code that asks for a store"),
            Patch(
                "torch.distributed.distributed_c10d",
                "_new_process_group_helper _new_group_with_tag split_group",
                "Making a group blocks for good if a member is missing",
            ),
            Patch(
                "torch.distributed.distributed_c10d",
                "_get_split_source",
                "Nothing could free a rank that waits in the split of a communicator",
            ),
            Patch(
                "torch.distributed.ProcessGroup", "barrier", "Libraries name a device that a rank on a shared GPU lacks"
            ),
        ),
    ),
    Feature(
        "choice of a GPU",
        lost="A script's call of set_device may be missed",
        is_promise=True,
        patches=(Patch("torch._C", "_cuda_setDevice", "Under nbdist run, the script chooses its GPU"),),
    ),
    Feature(
        "stores of groups",
        lost="A group's store may lose its keys when the groups are rebuilt",
        is_promise=True,
        patches=(
            Patch("torch.distributed.ProcessGroup", "get_group_store", "A healing replaces the store of the backend"),
        ),
    ),
    Feature(
        "waits for a store",
        lost="A wait for a key in a store is not explained, and the stop button may not end it",
        is_promise=True,
        patches=(Patch("torch.distributed.Store", "get multi_get wait", "torch's wait cannot be interrupted"),),
    ),
    Feature(
        "RPC",
        lost="A hang in init_rpc or rpc.shutdown is not explained or ended",
        is_promise=True,
        patches=(
            Patch("torch.distributed.rpc", "init_rpc shutdown", "Both block for good if a rank is missing"),
            Patch(
                "torch.distributed.rpc.TensorPipeRpcBackendOptions",
                "__init__",
                "Its shared memory fails with many ranks on one machine: https://github.com/pytorch/pytorch/issues/85607",
            ),
        ),
    ),
    Feature(
        "rendezvous of child processes",
        lost="A child process that tries to join the pool's group may wait for good",
        is_promise=True,
        patches=(
            Patch("multiprocessing.spawn", "get_preparation_data", "It carries the next patch into a spawned child"),
            Patch(
                "torch.distributed.rendezvous",
                "_create_c10d_store",
                "A child inherits its rank's address, and would wait there",
            ),
        ),
    ),
    Feature(
        "steps",
        lost="A stop may land inside a step, and pauses, periodic saves, warnings, --check and --watch miss the steps",
        is_promise=True,
        patches=(
            Patch("torch.optim.Optimizer", "profile_hook_step", "torch has no hook for a step that raises"),
            Patch("torch.optim.lr_scheduler.LRScheduler", "step", "Schedulers have no hooks"),
            Patch("torch.amp.GradScaler", "update", "Scalers have no hooks"),
        ),
    ),
    Feature(
        "hooks of optimizers",
        lost="Steps are missed, and after a fault on NCCL an optimizer may step on gradients that were never reduced",
        is_promise=True,
        patches=(
            Patch(
                "torch.optim.optimizer",
                "register_optimizer_step_pre_hook register_optimizer_step_post_hook",
                "Public hooks, just before and after an update",
            ),
        ),
    ),
    Feature(
        "backward passes",
        lost="The gradients of a step that a fault cut short may be added to the next step's, and "
        "--check misses NaN in them",
        is_promise=True,
        patches=(
            Patch("torch.autograd", "_engine_run_backward", "torch has no hook for the start of any backward pass"),
        ),
    ),
    Feature(
        "batches",
        lost="Warnings about data may be missing",
        is_promise=True,
        patches=(
            Patch("torch.utils.data.DataLoader", "_get_iterator", "Loaders have no hooks"),
            Patch(
                "torch.utils.data.dataloader._BaseDataLoaderIter",
                "_reset _next_index __next__",
                "Likewise for their iterators",
            ),
        ),
    ),
    Feature(
        "DDP",
        lost="After a fault, the state of DDP may not be reset or checked",
        is_promise=True,
        patches=(
            Patch(
                "torch.nn.parallel.DistributedDataParallel",
                "_ddp_init_helper",
                "Every model's reducer must be reset after a fault",
            ),
        ),
    ),
    Feature(
        "forward passes of DDP",
        lost="Warnings about DDP may be missing, and a loop without an optimizer may be stopped in mid-step",
        is_promise=True,
        patches=(
            Patch(
                "torch.nn.parallel.DistributedDataParallel",
                "_pre_forward",
                "A global hook would slow every module down",
            ),
        ),
    ),
    Feature(
        "forward passes of FSDP1",
        lost="Warnings about FSDP may be missing",
        is_promise=True,
        patches=(
            Patch(
                "torch.distributed.fsdp.FullyShardedDataParallel",
                "forward",
                "A global hook would slow every module down",
            ),
        ),
    ),
    Feature(
        "forward passes of FSDP2",
        lost="Warnings about fully_shard may be missing",
        is_promise=True,
        patches=(
            Patch(
                "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState",
                "_root_pre_forward",
                "A global hook would slow every module down",
            ),
        ),
    ),
    Feature(
        "GradScaler",
        lost="After a fault, the state of a GradScaler may not be reset",
        is_promise=True,
        patches=(
            Patch(
                "torch.amp.GradScaler",
                "_check_scale_growth_tracker",
                "A scaler that was stopped in mid-step must be reset",
            ),
        ),
    ),
    Feature(
        "scaled losses",
        lost="--check may take a scaler's overflow for a fault",
        is_promise=True,
        patches=(
            Patch(
                "torch.amp.GradScaler",
                "scale _lazy_init_scale_growth_tracker",
                "Only under --check: a scaled loss may overflow",
            ),
        ),
    ),
    Feature(
        "verifying",
        lost="%dist_verify cannot derive a reference",
        is_promise=False,
        patches=(
            Patch(
                "torch.distributed.ProcessGroup, DeviceMesh and DTensor",
                "size from_local",
                "Only while %dist_verify runs a step as one process, whose groups have one rank",
            ),
            Patch(
                "torch.Tensor",
                "to_local full_tensor redistribute",
                "Likewise, and only for a step that calls a DTensor's methods on what is then a whole tensor",
            ),
        ),
    ),
    Feature(
        "exercises",
        lost="An exercise cannot be checked",
        is_promise=False,
        patches=(
            Patch(
                "torch.distributed.Work",
                "wait is_completed get_future",
                "Only while an exercise is checked, since an answer that never waits may be right by luck",
            ),
        ),
    ),
    Feature(
        "calls of modules",
        lost="--check and a profile cannot name a module, and an evaluation in a pause may change the run",
        is_promise=True,
        patches=(
            Patch(
                "torch.nn.Module",
                "__call__",
                "Only for --check, a profile, a pause and %dist_verify: global hooks see no keyword arguments",
            ),
        ),
    ),
    Feature(
        "passes over data",
        lost="An evaluation in a pause may move the run's loader on",
        is_promise=True,
        patches=(
            Patch(
                "torch.utils.data.DataLoader", "__iter__", "Only in a pause, and also on the run's samplers and streams"
            ),
        ),
    ),
    Feature(
        "workers at a last save",
        lost="A SIGTERM to every process may end a DataLoader's workers, and fail the cell before its last save",
        is_promise=True,
        patches=(
            Patch(
                "torch.utils.data._utils.signal_handling",
                "_set_worker_signal_handlers",
                "torch's handler lets a scheduler's SIGTERM end the worker",
            ),
            Patch(
                "torch.utils.data.dataloader._MultiProcessingDataLoaderIter",
                "_shutdown_workers",
                "Without that handler, a worker that is stuck in native code would outlast its loader",
            ),
        ),
    ),
    Feature(
        "the compiler's variables",
        lost="Environment variables that a cell sets for torch.compile may have no effect",
        is_promise=True,
        patches=(
            Patch("os.environ", "__setitem__ __delitem__", "torch reads them on import, which came before the cell"),
        ),
    ),
    Feature(
        "definitions for spawned children",
        lost="Spawned children, such as DataLoader workers, cannot use what cells define",
        is_promise=True,
        patches=(
            Patch("multiprocessing.reduction.ForkingPickler", "reducer_override", "A child cannot import a cell"),
        ),
    ),
    Feature(
        "dist.breakpoint",
        lost="dist.breakpoint() may wait for input that cannot come",
        is_promise=True,
        patches=(Patch("torch.distributed", "breakpoint", "Its pdb reads a standard input that a rank lacks"),),
    ),
    Feature(
        "loading of weights",
        lost="Warnings may miss a load that skips weights, or that makes replicas differ",
        is_promise=False,
        patches=(Patch("torch.nn.Module", "load_state_dict", "torch has no global hook for it"),),
    ),
    Feature(
        "advice on checkpointing",
        lost="A report of missing gradients may lack its advice",
        is_promise=False,
        patches=(
            Patch(
                "torch.utils.checkpoint.CheckpointFunction",
                "forward",
                "A reentrant checkpoint hides its graph from DDP",
            ),
        ),
    ),
    Feature(
        "advice on caught errors",
        lost="A report may not say that a rank has caught an OutOfMemoryError",
        is_promise=False,
        patches=(Patch("torch.OutOfMemoryError", "__init__", "Python reports a caught exception only to a tracer"),),
    ),
    Feature(
        "advice on RRefs",
        lost="An RRef that torch refuses may lack its advice",
        is_promise=False,
        patches=(
            Patch(
                "torch.distributed.rpc.internal._InternalRPCPickler",
                "_py_rref_receiver",
                "torch's own error does not name the cause",
            ),
        ),
    ),
    Feature(
        "multiprocessing's temporary folder",
        lost="A rank that is killed may leave a temporary folder behind",
        is_promise=False,
        patches=(Patch("multiprocessing.process.BaseProcess", "_config", "It moves into the pool's own folder"),),
    ),
)

BY_NAME = {feature.name: feature for feature in FEATURES}


def attributes() -> set[tuple[str, str]]:
    """Return the name of the feature and of the attribute, for each attribute in the table."""
    return {(each.name, name) for each in FEATURES for patch in each.patches for name in patch.attributes.split()}


def describe_losses(failed: Mapping[str, str]) -> list[str]:
    """Return a notice for each failed feature on which a promise depends. `failed` has their reasons, by name."""
    return [
        f'{BY_NAME[name].lost}, because the patch "{name}" could not be installed ({reason}). '
        "Upgrade nbdist, or go back to an older version of torch."
        for name, reason in failed.items()
        if BY_NAME[name].is_promise
    ]
