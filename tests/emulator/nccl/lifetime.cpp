// Creating, splitting, destroying and aborting communicators.
#include <fcntl.h>
#include <sys/mman.h>

#include <random>
#include <utility>

#include "communicator.h"

namespace emu::nccl {
namespace {

std::shared_ptr<Shared> map_shared(const std::string& path) {
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return nullptr;
  void* pages = ftruncate(file, sizeof(Shared)) ? MAP_FAILED
                                                : mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (pages == MAP_FAILED) return nullptr;
  return {(Shared*)pages, [](Shared* shared) { munmap(shared, sizeof(Shared)); }};
}

// The steps are in NCCL's order, which decides whether a rank that fails leaves its peers waiting. They wait for good,
// since their callers have no communicator to abort yet.
ncclResult_t join(Communicator& comm, const char* network) {
  if (spoiled()) return ncclUnhandledCudaError;
  if (auto error = check_network(network)) return error;

  auto path = directory() + "/nccl-" + comm.name;
  if (!(comm.shared = map_shared(path))) return ncclSystemError;
  comm.me().gpu = gpu_of(comm.device), comm.me().host = host_hash(), comm.me().pid = getpid();
  poll([&] { return comm.everyone([](Member& member) { return member.pid != 0; }); });
  unlink(path.c_str());
  for (int rank = 0; rank < comm.size; rank++)
    for (int other = 0; other < rank; other++)
      if (auto error = check_shared_gpu(comm, rank, other)) return error;

  size_t bytes = setting("GPU_EMULATOR_COMMUNICATOR_MEGABYTES", 128) << 20;
  if (!reserve(comm.device, bytes)) return report(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  comm.reserved_bytes = bytes, comm.me().created = true;
  poll([&] { return comm.everyone([&](Member& member) { return member.created || member.host != comm.me().host; }); });
  return ncclSuccess;
}

ncclResult_t create(ncclComm_t handle, std::string name, int rank, int size, int device, const char* network) {
  std::shared_ptr<Communicator> comm(new Communicator{name, rank, size, device});
  if (auto error = join(*comm, network)) return error;
  return handle->communicator = comm, ncclSuccess;
}

// The ranks exchange colours over a ring of sockets, so a lost neighbour is noticed even on one host.
ncclResult_t exchange_colors(Communicator& parent, int number, int color, int key) {
  parent.me().color[number % 2] = color, parent.me().key[number % 2] = key, parent.me().splits = number;
  auto has_called = [&](Member& member) { return member.splits >= number; };
  Member& neighbour = parent.member(parent.previous());
  auto lost = [&] { return neighbour.gone() && !has_called(neighbour); };
  poll([&] { return parent.aborted || parent.everyone(has_called) || lost(); });
  return parent.aborted ? ncclInternalError : lost() ? report_closed_connection(parent.previous()) : ncclSuccess;
}

ncclResult_t split(Communicator& parent, int color, int key, ncclComm_t* out, const char* network) {
  int number = parent.me().splits + 1, slot = number % 2, rank = 0, size = 0;
  if (auto error = exchange_colors(parent, number, color, key)) return error;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  for (int other = 0; other < parent.size; other++)
    if (Member& member = parent.member(other); member.color[slot] == color)
      size++, rank += std::pair(member.key[slot], other) < std::pair(key, parent.rank);
  auto name = parent.name + "-" + std::to_string(number) + "-" + std::to_string(color);
  return create(*out = new ncclComm, name, rank, size, parent.device, network);
}

// Even an abort waits for the communicator's kernels, and for every graph that has captured one to be destroyed.
// Only then do its sockets close.
ncclResult_t finalize(Communicator& comm) {
  poll([&] { return (comm.finished == comm.launched || spoiled()) && comm.graph_token.use_count() == 1; });
  return comm.me().closed = true, ncclSuccess;
}

ncclResult_t reclaim(ncclComm_t handle, Communicator& comm) {
  finalize(comm);
  drain(comm.device);  // freeing device memory waits for the kernels of other communicators too
  if (handle->communicator.exchange(nullptr)) release(comm.device, comm.reserved_bytes);
  return ncclSuccess;
}

// After an asynchronous error, NCCL refuses to split, finalize or destroy a communicator. An abort still works.
template <class Job>
ncclResult_t if_healthy(ncclComm_t handle, Job job) {
  auto comm = lookup(handle);
  if (!comm) return ncclInvalidArgument;
  if (ncclResult_t error = comm->async_error; error && !comm->aborted) return error;
  return in_group([=] { return job(*comm); });
}

}  // namespace
}  // namespace emu::nccl

using namespace emu::nccl;

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) { return *handle = buffer, ncclSuccess; }
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclMemFree(void* address) { return cudaFree(address) ? ncclUnhandledCudaError : ncclSuccess; }

ncclResult_t ncclMemAlloc(void** address, size_t size) {
  return cudaMalloc(address, size) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* size) {
  auto comm = lookup(handle);
  return comm ? (*size = comm->size, ncclSuccess) : ncclInvalidArgument;
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  auto comm = lookup(handle);
  return comm ? (*rank = comm->rank, ncclSuccess) : ncclInvalidArgument;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (auto error = check_interface()) return error;
  std::random_device random;
  *id = {};
  return snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random()), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  int device;
  if (auto error = check_interface()) return error;
  if (size > MOST_RANKS || rank < 0 || rank >= size) return ncclInvalidArgument;
  if (cudaGetDevice(&device) || cudaSetDevice(device)) return ncclUnhandledCudaError;
  return in_group([=, handle = *out = new ncclComm, network = config ? config->netName : nullptr] {
    return create(handle, id.internal, rank, size, device, network);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* out, ncclConfig_t* config) {
  *out = nullptr;
  const char* network = config ? config->netName : nullptr;
  return if_healthy(handle, [=](Communicator& parent) { return split(parent, color, key, out, network); });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) { return lookup(handle) ? if_healthy(handle, finalize) : ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return lookup(handle) ? if_healthy(handle, [=](Communicator& comm) { return reclaim(handle, comm); }) : ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  auto comm = lookup(handle);
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  return in_group([=] { return reclaim(handle, *comm); });
}

}  // extern "C"
