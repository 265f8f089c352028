"""The private parts of torch and ipyparallel that nbdist relies on. A failure here names what a new version moved."""

import functools
import importlib
import inspect

import pytest
import torch.distributed as dist

from nbdist._guard.backends.nccl.runtime import Runtime
from nbdist._torch import c10d_operators, cuda_waits, group_creation
from nbdist._torch.names import moved, native

NAMES = {
    "torch._C": "_dispatch_keyset_full_after _current_graph_task_id _dynamo.eval_frame.set_code_exec_strategy "
    "_autograd._get_sequence_nr _current_autograd_node _DisableTorchDispatch _has_storage",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter._next_index _BaseDataLoaderIter._reset",
    "torch._ops": "OpOverload.redispatch",
    "torch.library": "Library._destroy",
    "torch.distributed": "ProcessGroup.unbox ProcessGroup.boxed Work.unbox Work._source_rank "
    "ProcessGroup._start_coalescing ProcessGroup._end_coalescing ProcessGroup._register_backend "
    "ProcessGroup._set_default_backend ProcessGroup._set_group_name ProcessGroup._device_types "
    "Reducer._reset_state Reducer._check_reducer_finalized Reducer._push_all_rebuilt_params Reducer._rebuild_buckets",
    "torch.distributed.distributed_c10d": "_world.group_count _world.pg_group_ranks _world.pg_coalesce_state "
    "_update_default_pg _resolve_process_group _unregister_process_group _get_split_source _new_group_with_tag "
    "_world.pg_map _world.pg_names _world.pg_backend_config _world.pg_to_tag _world.tags_to_pg "
    "_get_default_timeout",
    "torch.distributed.rpc": "_init_counter api._all_gather_sequence_id api._all_gather_sequence_id_to_states "
    "api._wait_all_workers api._get_current_rpc_agent api._is_current_rpc_agent_set "
    "internal._InternalRPCPickler._py_rref_receiver",
    "torch.amp": "GradScaler._check_scale_growth_tracker",
    "torch.optim": "Optimizer.profile_hook_step",
    "torch.autograd": "_engine_run_backward",
    "torch.distributed.optim": "ZeroRedundancyOptimizer._sync_param_groups",
    "torch.distributed.fsdp._flat_param": "FlatParamHandle.reshard FlatParamHandle._free_low_precision_sharded_param",
    "torch.distributed.rendezvous": "_rendezvous_handlers",
    "torch.nn.parallel": "DistributedDataParallel._ddp_init_helper DistributedDataParallel._update_process_group "
    "DistributedDataParallel._remove_autograd_hooks DistributedDataParallel._build_params_for_reducer "
    "DistributedDataParallel._pre_forward",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "FSDPState._root_pre_forward",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "FSDPParamGroup._to_sharded "
    "FSDPParamGroup.unshard FSDPParamGroup.post_backward",
    "torch.distributed.pipelining.schedules": "_PipelineSchedule",
    "asyncio": "_enter_task _leave_task _set_running_loop",
    "multiprocessing.util": "_exit_function",
    "runpy": "_run_module_as_main",
    "threading": "_shutdown",
    "weakref": "finalize._registry",
    "ipyparallel.engine.app": "Kernel IPEngine.init_connector IPEngine.init_signal IPEngine.out_stream_factory "
    "IPEngine.registrar IPEngine.start_heartbeat Kernel.init_metadata Kernel.finish_metadata Kernel.get_engine_info",
    "ipyparallel.controller.hub": "Hub.register_engine Hub.finish_registration Hub.unregister_engine Hub.by_ident",
    "ipykernel.kernelbase": "Kernel._publish_status Kernel.pre_handler_hook Kernel.do_debug_request",
    "ipykernel.compiler": "get_file_name get_tmp_directory",
}


def missing(owner, names):
    def has(name):
        return functools.reduce(lambda found, part: getattr(found, part, None), name.split("."), owner) is not None

    return [name for name in names.split() if not has(name)]


@pytest.mark.parametrize("module", NAMES)
def test_private_names_exist(module):
    assert missing(importlib.import_module(module), NAMES[module]) == []


def test_no_name_of_the_guard_has_moved():
    assert moved == []


def test_every_distributed_operator_is_known():
    assert set(c10d_operators.operators()) - set(c10d_operators.KINDS) == set()


def test_groups_are_created_with_the_arguments_that_nbdist_passes():
    names = list(inspect.signature(group_creation.create_group).parameters)
    assert names[:6] == ["group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"]
    assert {"backend_options", "timeout", "device_id"} <= set(names)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")
def test_nccl_can_be_aborted_and_built():
    assert missing(dist.ProcessGroupNCCL, "abort options get_error") == []
    assert missing(native, "_cuda_getCurrentRawStream _CudaEventBase " + " ".join(cuda_waits.DEVICE_WAITS)) == []
    Runtime()  # raises unless torch has loaded CUDA's runtime where ctypes finds it
    options = dist.ProcessGroupNCCL.Options()
    assert missing(options, "is_high_priority_stream config") == []
