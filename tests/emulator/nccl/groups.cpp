// The calls that post operations, and the groups that collect and launch them.
#include <utility>

#include "operation.h"

namespace emu::nccl {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<std::function<ncclResult_t()>> jobs;
  std::vector<std::vector<Operation>> kernels;  // one for each communicator
};
thread_local Group group;

// A communicator runs its kernels in the order of their launch, whatever their streams.
ncclResult_t launch_kernel(const std::vector<Operation>& operations) {
  Communicator* comm = operations[0].comm.get();
  int previous;
  cudaGetDevice(&previous), cudaSetDevice(comm->device);
  Task task;
  if (capturing(operations[0].stream)) {
    task = [operations, token = comm->size > 1 ? comm->graph_token : nullptr] { run_kernel(operations); };
  } else {
    task = [operations, comm, turn = comm->launched++] {
      poll([&] { return comm->finished == turn || spoiled(); });
      run_kernel(operations);
      comm->finished++;
    };
  }
  cudaError_t error = launch(operations[0].stream, std::move(task));
  cudaSetDevice(previous);
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

void add_to_group(Operation op) {
  auto kernel = std::ranges::find(group.kernels, op.comm, [](auto& operations) { return operations[0].comm; });
  (kernel == group.kernels.end() ? group.kernels.emplace_back() : *kernel).push_back(std::move(op));
}

ncclResult_t post(Kind kind, const void* input, void* output, size_t count, ncclDataType_t type, int peer,
                  ncclRedOp_t reduction, ncclComm_t handle, cudaStream_t stream) {
  auto comm = lookup(handle);
  if (!comm || comm->aborted || peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  Operation op{kind, comm, stream, backing(input), backing(output), count, type, peer, reduction};
  if (reduction >= ncclNumOps) op.factor = comm->factors[reduction - ncclNumOps];
  ncclResult_t error = comm->async_error;
  ncclGroupStart();
  if (error) group.error = error;
  else if (count || op.is_message()) add_to_group(std::move(op));
  return ncclGroupEnd() ?: error;
}

// NCCL makes its gather and its all-to-all out of messages.
template <class Body>
ncclResult_t post_for_each_rank(ncclComm_t handle, Body post_for) {
  auto comm = lookup(handle);
  if (!comm) return ncclInvalidArgument;
  ncclResult_t error = ncclGroupStart();
  for (int rank = 0; rank < comm->size && !error; rank++) error = post_for(rank, comm->rank);
  return ncclGroupEnd() ?: error;
}

}  // namespace

ncclResult_t in_group(std::function<ncclResult_t()> job) {
  ncclGroupStart();
  group.jobs.push_back(std::move(job));
  return ncclGroupEnd();
}

}  // namespace emu::nccl

using namespace emu::nccl;

extern "C" {

ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!group.depth) return ncclInvalidUsage;
  if (--group.depth) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.error) return ended.error;
  for (auto& job : ended.jobs)
    if (auto error = job()) return error;
  for (auto& operations : ended.kernels)
    if (auto error = connect(operations)) return error;
  for (auto& operations : ended.kernels)
    if (auto error = launch_kernel(operations)) return error;
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t where,
                                      ncclComm_t handle) {
  auto comm = lookup(handle);
  if (!comm) return ncclInvalidArgument;
  std::function<double()> read = [type, at = emu::backing(scalar)] { return read_scalar(type, at); };
  if (where == ncclScalarHostImmediate) read = [factor = read()] { return factor; };
  comm->factors.push_back(read);
  return *op = ncclRedOp_t(ncclNumOps + comm->factors.size() - 1), ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

#define DATA const void *in, void *out, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream
#define POST(kind, peer, reduction) return post(kind, in, out, count, type, peer, reduction, comm, stream)

ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, WHERE) { POST(ALL_REDUCE, 0, op); }
ncclResult_t ncclReduce(DATA, ncclRedOp_t op, int root, WHERE) { POST(REDUCE, root, op); }
ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t op, WHERE) { POST(REDUCE_SCATTER, 0, op); }
ncclResult_t ncclBroadcast(DATA, int root, WHERE) { POST(BROADCAST, root, ncclSum); }
ncclResult_t ncclAllGather(DATA, WHERE) { POST(ALL_GATHER, 0, ncclSum); }

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, WHERE) {
  return post(BROADCAST, data, data, count, type, root, ncclSum, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, WHERE) {
  return post(SEND, in, nullptr, count, type, peer, ncclSum, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, WHERE) {
  return post(RECEIVE, nullptr, out, count, type, peer, ncclSum, comm, stream);
}

ncclResult_t ncclGather(DATA, int root, WHERE) {
  if (!count) return ncclSuccess;
  return post_for_each_rank(comm, [&](int rank, int me) {
    ncclResult_t error = rank == root ? ncclSend(in, count, type, root, comm, stream) : ncclSuccess;
    if (error || me != root) return error;
    return ncclRecv((char*)out + rank * count * size_of(type), count, type, rank, comm, stream);
  });
}

ncclResult_t ncclAlltoAll(DATA, WHERE) {
  if (!count) return ncclSuccess;
  return post_for_each_rank(comm, [&](int rank, int) {
    size_t offset = rank * count * size_of(type);
    if (auto error = ncclSend((const char*)in + offset, count, type, rank, comm, stream)) return error;
    return ncclRecv((char*)out + offset, count, type, rank, comm, stream);
  });
}

}  // extern "C"
