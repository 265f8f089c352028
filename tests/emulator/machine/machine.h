// The emulated machine, as all the processes of one run see it. Nothing here initialises CUDA.
#pragma once
#include <string>
#include <vector>

namespace emu {

constexpr char GPU_NAME[] = "Emulated GPU";

long setting(const char* name, long otherwise);
std::string directory();  // shared by the processes of one run
bool alive(int pid);

int gpu_count();
size_t gpu_memory();
std::string gpu_uuid(int gpu);

// The bytes in use by each process that has a context on the GPU.
struct Usage {
  int pid;
  size_t bytes;
};
void publish_usage(int gpu, size_t bytes);
std::vector<Usage> usages(int gpu);

}  // namespace emu
