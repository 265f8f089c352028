// The state of CUDA in one process, which the files of this folder share.
#pragma once
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "../emulator.h"

struct CUgraph_st {
  std::vector<emu::Task> tasks;  // in the order of capture, which satisfies every dependency
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id owner;
  bool invalid = false;
};
struct CUgraphExec_st {
  std::vector<emu::Task> tasks;
};
struct CUstream_st {
  int device, priority;
  std::deque<emu::Task> queue;
  std::condition_variable wake;
  uint64_t submitted = 0, done = 0;
  CUgraph_st* capture = nullptr;
};
struct CUevent_st {
  int device;
  bool timed;
  CUstream_st* stream = nullptr;  // complete once stream->done reaches the ticket
  uint64_t ticket = 0;
  unsigned long long capture = 0;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
  bool complete() const { return !stream || stream->done >= ticket; }
};

namespace emu {

using Lock = std::unique_lock<std::mutex>;

struct Device {
  int gpu;
  CUstream_st* default_stream = nullptr;  // exists once the process has a context here
  size_t used = 0;
};
struct Block {
  size_t size;
  char* memory;
  int device;  // -1 for pinned host memory
};
struct State {
  std::mutex mutex, blocks_mutex;
  std::condition_variable progress;
  pid_t pid = getpid();
  std::vector<Device> devices;
  std::vector<CUstream_st*> streams;
  std::vector<CUgraph_st*> captures;
  std::map<const char*, Block> blocks;
  std::atomic<bool> spoiled{false};
  bool queries_block = setting("GPU_EMULATOR_BLOCKING_QUERIES", 0);
  int synchronizing_threads = 0;
};

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// devices.cpp
State& state();
Device& context();  // of the current device; made on first use
cudaError_t fail(cudaError_t error);
cudaError_t usable();
cudaError_t healthy();

// streams.cpp
CUstream_st* new_stream(int device, int priority);
CUstream_st* resolve(cudaStream_t stream);
cudaError_t submit(Lock& lock, CUstream_st* stream, Task task);
cudaError_t synchronize(Lock& lock, CUstream_st* stream, uint64_t ticket);
cudaError_t synchronize_device(Lock& lock, int device);
cudaError_t begin_query(Lock& lock);

// graphs.cpp
cudaError_t invalidate(CUgraph_st* graph);
cudaError_t forbid_in_capture(CUstream_st* stream = nullptr);

}  // namespace emu

#define TRY(call) \
  if (cudaError_t error = (call)) return error
#define ENTER     \
  TRY(healthy()); \
  Lock lock(state().mutex)
