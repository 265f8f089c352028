// Compiled kernels cannot run: kernels.cpp takes over above them. One that is launched all the same is named.
#include <cstring>

#include "state.h"

namespace {

std::map<const void*, const char*>& kernel_names() {
  static auto* names = new std::map<const void*, const char*>;
  return *names;
}

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
thread_local Configuration configuration;

}  // namespace

using namespace emu;

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return (void**)binary; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) { kernel_names()[kernel] = name; }
cudaError_t __cudaGetKernel(const void** out, const void* kernel) { return *out = kernel, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configuration = {grid, block, shared, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = configuration.grid, *block = configuration.block;
  return *shared = configuration.shared, *stream = configuration.stream, cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  const char* name = kernel_names().contains(kernel) ? kernel_names()[kernel] : "?";
  if (strstr(name, "spin_kernel")) {  // torch.cuda._sleep, at 1 GHz
    std::chrono::nanoseconds time(*(int64_t*)arguments[0]);
    return launch(stream, [time] { std::this_thread::sleep_for(time); });
  }
  fprintf(stderr, "gpu emulator: cannot run the kernel %s\n", name);
  return fail(cudaErrorNotSupported);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
