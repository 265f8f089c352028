// Devices, contexts and errors.
#include <cuda.h>

#include <cstring>
#include <sstream>
#include <utility>

#include "state.h"

namespace emu {

static std::vector<Device> visible_devices() {
  std::vector<Device> devices;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; !chosen && gpu < gpu_count(); gpu++) devices.push_back({gpu});
  std::istringstream tokens(chosen ? chosen : "");
  for (std::string token; getline(tokens, token, ',');) {
    int gpu = 0;
    auto named = [&] { return token == std::to_string(gpu) || (token.size() > 4 && !gpu_uuid(gpu).find(token)); };
    while (gpu < gpu_count() && !named()) gpu++;
    if (gpu == gpu_count()) break;
    devices.push_back({gpu});
  }
  return devices;
}

// The first call initialises CUDA: it fixes the visible devices, and makes CUDA unusable after a fork.
State& state() {
  static State* made = new State{.devices = visible_devices()};  // never freed, since streams outlive main
  return *made;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t usable() {
  if (state().pid != getpid()) return fail(cudaErrorInitializationError);
  return state().devices.empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t healthy() {
  if (auto error = usable()) return error;
  return state().spoiled ? fail(cudaErrorAssert) : cudaSuccess;
}

Device& context() {
  Device& device = state().devices[current_device];
  if (!device.default_stream) {
    device.default_stream = new_stream(current_device, 0);
    publish_usage(device.gpu, device.used);
  }
  return device;
}

void spoil(const char* why) {
  fprintf(stderr, "emulated kernel: Assertion failed: %s\n", why);
  Lock lock(state().mutex);
  state().spoiled = true;
  state().progress.notify_all();
}

bool spoiled() { return state().spoiled; }
int gpu_of(int device) { return state().devices[device].gpu; }

}  // namespace emu

using namespace emu;

extern "C" {

// Errors and versions. The real runtime still supplies the errors' names and texts.

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  TRY(usable());
  return *count = state().devices.size(), cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  TRY(usable());
  return *device = current_device, cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  TRY(usable());
  if (device < 0 || device >= (int)state().devices.size()) return fail(cudaErrorInvalidDevice);
  Lock lock(state().mutex);
  current_device = device;
  return context(), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  TRY(usable());
  if (device < 0 || device >= (int)state().devices.size()) return fail(cudaErrorInvalidDevice);
  *p = {};
  strcpy(p->name, GPU_NAME);
  p->uuid.bytes[0] = p->pciBusID = gpu_of(device) + 1;
  p->totalGlobalMem = gpu_memory();
  p->major = 8, p->multiProcessorCount = 1, p->warpSize = 32, p->unifiedAddressing = 1;
  p->maxThreadsPerBlock = p->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? 8 : 0, usable();
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return snprintf(text, size, "0000:%02x:00.0", gpu_of(device) + 1), cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) { return *low = 0, *high = -3, cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  ENTER;
  context();
  for (auto* graph : state().captures) return invalidate(graph);
  return synchronize_device(lock, current_device);
}

// The few driver calls that torch makes. This library also answers as libcuda.so.1.

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (usable()) return CUDA_ERROR_NOT_INITIALIZED;
  return *flags = 0, *active = state().devices.at(device).default_stream != nullptr, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  return *out = (CUcontext)state().devices[current_device].default_stream, CUDA_SUCCESS;
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  return *function = (void*)unsupported, cudaSuccess;
}

}  // extern "C"
