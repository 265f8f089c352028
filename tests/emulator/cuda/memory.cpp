// Device memory and pinned memory. A device address is a range that faults, with ordinary memory behind it.
#include <sys/mman.h>

#include <cstring>

#include "state.h"

namespace emu {

static std::pair<const char*, Block> block_at(const void* address) {
  std::lock_guard lock(state().blocks_mutex);
  auto after = state().blocks.upper_bound((const char*)address);
  if (after == state().blocks.begin()) return {};
  auto [start, block] = *--after;
  return address < start + block.size ? std::pair{start, block} : std::pair<const char*, Block>{};
}

static void remember(const void* address, Block block) {
  std::lock_guard lock(state().blocks_mutex);
  state().blocks[(const char*)address] = block;
}

static Block forget(const void* address) {
  std::lock_guard lock(state().blocks_mutex);
  auto node = state().blocks.extract((const char*)address);
  return node ? node.mapped() : Block{};
}

static char* map_pages(size_t size, int protection) {
  return (char*)mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

char* backing(const void* address) {
  auto [start, block] = block_at(address);
  return start ? block.memory + ((const char*)address - start) : (char*)address;
}

static bool add_usage(Device& device, ssize_t bytes) {
  if (bytes > 0 && (size_t)bytes > gpu_memory() - device.used) return false;
  device.used += bytes;
  return publish_usage(device.gpu, device.used), true;
}

bool reserve(int device, size_t bytes) {
  Lock lock(state().mutex);
  return add_usage(state().devices[device], bytes);
}

void release(int device, size_t bytes) {
  Lock lock(state().mutex);
  add_usage(state().devices[device], -bytes);
}

}  // namespace emu

using namespace emu;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  ENTER;
  TRY(forbid_in_capture());
  if (size > gpu_memory() || !add_usage(context(), size)) return fail(cudaErrorMemoryAllocation);
  *address = size ? map_pages(size, PROT_NONE) : nullptr;
  if (size) remember(*address, {size, map_pages(size, PROT_READ | PROT_WRITE), current_device});
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  ENTER;
  context();
  if (!address) return cudaSuccess;
  TRY(forbid_in_capture());
  auto [start, block] = block_at(address);
  if (start != address) return fail(cudaErrorInvalidValue);
  TRY(synchronize_device(lock, block.device));
  forget(address), munmap(address, block.size), munmap(block.memory, block.size);
  return add_usage(state().devices[block.device], -block.size), cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  ENTER;
  return context(), remember(address, {size, (char*)address, -1}), cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  ENTER;
  TRY(synchronize_device(lock, current_device));
  return forget(address), cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return cudaHostRegister(*address = aligned_alloc(512, (size + 511) / 512 * 512), size, 0);
}

cudaError_t cudaFreeHost(void* address) {
  TRY(cudaHostUnregister(address));
  return free(address), cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  ENTER;
  return *total = gpu_memory(), *unused = *total - context().used, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  TRY(usable());
  auto [start, block] = block_at(address);
  *attributes = {};
  attributes->type = !start ? cudaMemoryTypeUnregistered : block.device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(block.device, 0);
  return cudaSuccess;
}

// Pageable memory is read at once, and a copy into it blocks.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  TRY(healthy());
  char *target = backing(to), *source = backing(from);
  std::shared_ptr<std::string> staged;
  if (!block_at(from).first) source = (staged = std::make_shared<std::string>(source, size))->data();
  TRY(launch(stream, [target, source, size, staged] { memmove(target, source, size); }));
  return block_at(to).first ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return launch(stream, [=, target = backing(to)] { memset(target, value, size); });
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

}  // extern "C"
