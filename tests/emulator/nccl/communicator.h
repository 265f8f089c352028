// A communicator, and the shared memory through which its ranks reach each other.
#pragma once
#define __CUDA_FP16_H__  // nccl.h includes these three, which need headers that the wheels lack
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "../emulator.h"

namespace emu::nccl {

constexpr int MOST_RANKS = 16;
constexpr int64_t PIPE_BYTES = 1 << 18;  // as with NCCL's buffers, a small send completes before it is received

// How far a rank has come with a connection: it has called, it has seen its peers call, it has seen that they saw.
enum Stage { ABSENT, CALLED, ANSWERED, CONNECTED };

struct Pipe {
  std::atomic<int64_t> written, read;  // an aborted kernel may push either past the other's limit
  std::atomic<Stage> sender, receiver;
  char bytes[PIPE_BYTES];
};

struct Member {
  std::atomic<int> pid, splits;
  int gpu;
  size_t host;
  int color[2], key[2];  // of the latest two splits
  std::atomic<bool> created, closed;
  std::atomic<Stage> ring;
  std::atomic<uint32_t> bell;  // a futex, which wakes this rank's kernel

  bool gone() const { return closed || !alive(pid); }
};

struct Shared {
  Member members[MOST_RANKS];
  Pipe ring[MOST_RANKS];  // from each rank to the next; untouched pages cost nothing
  Pipe messages[MOST_RANKS][MOST_RANKS];
};

struct Communicator {
  std::string name;
  int rank, size, device;
  std::shared_ptr<Shared> shared;
  size_t reserved_bytes = 0;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> async_error{ncclSuccess};
  std::atomic<uint64_t> launched{0}, finished{0};
  std::shared_ptr<int> graph_token = std::make_shared<int>();  // each captured kernel holds a copy
  std::vector<std::function<double()>> factors;                // of PreMulSum operations

  Member& member(int index) const { return shared->members[index]; }
  Member& me() const { return member(rank); }
  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
  bool across_network(int peer) const { return member(peer).host != me().host; }

  template <class Test>
  bool everyone(Test test) const { return std::all_of(shared->members, shared->members + size, test); }
};

template <class Test>
void poll(Test test) {
  for (int pause = 20; !test(); pause = std::min(2000, pause + pause / 4)) usleep(pause);
}

// Keeps the message for ncclGetLastError, and gives the error back. The messages are NCCL's, since callers show them.
ncclResult_t report(ncclResult_t error, const std::string& message);
ncclResult_t report_closed_connection(int peer);

// settings.cpp
ncclResult_t check_interface();
ncclResult_t check_network(const char* configured);
size_t host_hash();
ncclResult_t check_shared_gpu(const Communicator& comm, int rank, int other);

// groups.cpp
ncclResult_t in_group(std::function<ncclResult_t()> job);

}  // namespace emu::nccl

// The handle is never freed, and a call keeps the communicator alive, so an abort from another thread is safe.
struct ncclComm {
  std::atomic<std::shared_ptr<emu::nccl::Communicator>> communicator;  // empty once destroyed
};

namespace emu::nccl {

inline std::shared_ptr<Communicator> lookup(ncclComm_t handle) {
  return handle ? handle->communicator.load() : nullptr;
}

}  // namespace emu::nccl
