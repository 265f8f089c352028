// A stream is a thread with a queue. None synchronises with the default stream, as none of torch's does.
#include <signal.h>

#include "state.h"

namespace emu {

constexpr size_t QUEUE_DEPTH = 1024;

CUstream_st* new_stream(int device, int priority) {
  return state().streams.emplace_back(new CUstream_st{device, priority});
}

CUstream_st* resolve(cudaStream_t stream) {
  return stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread ? stream : context().default_stream;
}

static void serve(CUstream_st* stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "emulated stream");
  for (Lock lock(state().mutex);; state().progress.notify_all()) {
    stream->wake.wait(lock, [&] { return !stream->queue.empty(); });
    Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    if (!state().spoiled) task();
    task = nullptr;
    lock.lock();
    stream->done++;
  }
}

cudaError_t submit(Lock& lock, CUstream_st* stream, Task task) {
  if (stream->capture) {
    if (stream->capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
    stream->capture->tasks.push_back(std::move(task));
    return cudaSuccess;
  }
  state().progress.wait(lock, [&] { return stream->queue.size() < QUEUE_DEPTH; });
  stream->queue.push_back(std::move(task));
  if (!stream->submitted++) std::thread(serve, stream).detach();
  stream->wake.notify_one();
  return cudaSuccess;
}

static cudaError_t await(Lock& lock, CUstream_st* stream, uint64_t ticket) {
  state().progress.wait(lock, [&] { return !stream || stream->done >= ticket || state().spoiled; });
  return healthy();
}

cudaError_t synchronize(Lock& lock, CUstream_st* stream, uint64_t ticket) {
  state().synchronizing_threads++;
  cudaError_t error = await(lock, stream, ticket);
  if (!--state().synchronizing_threads && state().queries_block) state().progress.notify_all();
  return error;
}

cudaError_t synchronize_device(Lock& lock, int device) {
  std::vector<std::pair<CUstream_st*, uint64_t>> tickets;
  for (auto* stream : state().streams)
    if (stream->device == device) tickets.emplace_back(stream, stream->submitted);
  for (auto [stream, ticket] : tickets) TRY(synchronize(lock, stream, ticket));
  return cudaSuccess;
}

// torch's authors have seen a query hang behind a lock that the driver holds for a synchronising thread.
cudaError_t begin_query(Lock& lock) {
  if (state().queries_block) state().progress.wait(lock, [] { return !state().synchronizing_threads; });
  return healthy();
}

cudaError_t launch(cudaStream_t stream, Task task) {
  ENTER;
  return submit(lock, resolve(stream), std::move(task));
}

bool idle(cudaStream_t handle) {
  Lock lock(state().mutex);
  auto* stream = resolve(handle);
  return stream->done == stream->submitted && !stream->capture && !state().spoiled;
}

bool capturing(cudaStream_t stream) {
  Lock lock(state().mutex);
  return resolve(stream)->capture;
}

void drain(int device) {
  Lock lock(state().mutex);
  synchronize_device(lock, device);
}

}  // namespace emu

using namespace emu;

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  ENTER;
  return context(), *stream = new_stream(current_device, priority), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  ENTER;
  return *priority = resolve(stream)->priority, cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  ENTER;
  TRY(begin_query(lock));
  auto* stream = resolve(handle);
  TRY(forbid_in_capture(stream));
  return stream->done == stream->submitted ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  ENTER;
  auto* stream = resolve(handle);
  TRY(forbid_in_capture(stream));
  return synchronize(lock, stream, stream->submitted);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER;
  auto* stream = resolve(handle);
  for (auto* graph : state().captures)
    if (graph->id == event->capture) return stream->capture = graph, cudaSuccess;
  if (event->complete() || event->stream == stream) return cudaSuccess;
  return submit(lock, stream, [awaited = event->stream, ticket = event->ticket] {
    Lock lock(state().mutex);
    await(lock, awaited, ticket);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return launch(stream, [=] { function(data); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
  return launch(stream, [=] { function(stream, cudaSuccess, data); });
}

}  // extern "C"
