// A graph is the list of tasks that its streams were given during the capture.
#include "state.h"

namespace emu {

cudaError_t invalidate(CUgraph_st* graph) {
  graph->invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

// Queries, waits and allocations spoil a capture, even from another thread.
cudaError_t forbid_in_capture(CUstream_st* stream) {
  if (stream && stream->capture) return invalidate(stream->capture);
  for (auto* graph : state().captures) {
    bool ours = graph->owner == std::this_thread::get_id() && graph->mode != cudaStreamCaptureModeRelaxed;
    bool global = graph->mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal;
    if (global || (ours && capture_mode != cudaStreamCaptureModeRelaxed)) return invalidate(graph);
  }
  return cudaSuccess;
}

}  // namespace emu

using namespace emu;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  ENTER;
  static unsigned long long count = 0;
  auto* stream = resolve(handle);
  if (stream != handle || stream->capture) return fail(cudaErrorStreamCaptureUnsupported);
  stream->capture = state().captures.emplace_back(new CUgraph_st{{}, ++count, mode, std::this_thread::get_id()});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* out) {
  ENTER;
  CUgraph_st* graph = resolve(handle)->capture;
  if (!graph) return fail(cudaErrorIllegalState);
  for (auto* stream : state().streams)
    if (stream->capture == graph) stream->capture = nullptr;
  std::erase(state().captures, graph);
  *out = graph->invalid ? nullptr : graph;
  return *out ? cudaSuccess : (delete graph, fail(cudaErrorStreamCaptureInvalidated));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* out, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* count) {
  ENTER;
  CUgraph_st* graph = resolve(stream)->capture;
  *status = !graph ? cudaStreamCaptureStatusNone
                   : graph->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id && graph) *id = graph->id;
  if (out) *out = graph;
  if (count) *count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return *out = new CUgraphExec_st{graph->tasks}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return launch(stream, [tasks = graph->tasks] {
    for (auto& task : tasks) task();
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->tasks.size(), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

}  // extern "C"
