// An event is a place in a stream's queue.
#include "state.h"

using Clock = std::chrono::steady_clock;
using namespace emu;

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ENTER;
  return context(), *event = new CUevent_st{current_device, !(flags & cudaEventDisableTiming)}, cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, healthy(); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  ENTER;
  auto* stream = resolve(handle);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  event->capture = stream->capture ? stream->capture->id : 0;
  if (event->timed) {
    auto time = event->time = std::make_shared<Clock::time_point>();
    TRY(submit(lock, stream, [time] { *time = Clock::now(); }));
  }
  return event->stream = stream, event->ticket = stream->submitted, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER;
  TRY(begin_query(lock));
  TRY(forbid_in_capture());
  return event->capture ? fail(cudaErrorCapturedEvent) : event->complete() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER;
  TRY(forbid_in_capture());
  return event->capture ? fail(cudaErrorCapturedEvent) : synchronize(lock, event->stream, event->ticket);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  ENTER;
  if (!start->time || !end->time) return fail(cudaErrorInvalidResourceHandle);
  if (!start->complete() || !end->complete()) return fail(cudaErrorNotReady);
  return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), cudaSuccess;
}

}  // extern "C"
