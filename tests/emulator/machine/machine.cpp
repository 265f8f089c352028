// Settings come from the environment. Each context is a file that holds its bytes in use.
#include "machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstring>

namespace emu {

static bool read_file(const std::string& path, void* into, size_t size) {
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  bool got = read(file, into, size) > 0;
  return close(file), got;
}

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

std::string directory() { return getenv("GPU_EMULATOR_DIRECTORY") ?: "/dev/shm"; }

// A zombie still answers kill(pid, 0), although its sockets and its context are gone.
bool alive(int pid) {
  char status[128] = {};
  if (!read_file("/proc/" + std::to_string(pid) + "/stat", status, sizeof status - 1)) return false;
  const char* name_end = strrchr(status, ')');
  return name_end && name_end[2] != 'Z' && name_end[2] != 'X';
}

int gpu_count() { return setting("GPU_EMULATOR_DEVICES", 2); }
size_t gpu_memory() { return setting("GPU_EMULATOR_MEGABYTES", 8192) << 20; }

std::string gpu_uuid(int gpu) {
  char text[48];
  snprintf(text, sizeof text, "GPU-%02x000000-0000-0000-0000-000000000000", gpu + 1);
  return text;
}

void publish_usage(int gpu, size_t bytes) {
  auto path = directory() + "/context-" + std::to_string(gpu) + "-" + std::to_string(getpid());
  int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  if (write(file, &bytes, sizeof bytes) < 0) perror("gpu emulator");
  close(file);
}

std::vector<Usage> usages(int gpu) {
  std::vector<Usage> found;
  DIR* folder = opendir(directory().c_str());
  if (!folder) return found;
  while (dirent* entry = readdir(folder)) {
    int its_gpu, pid;
    if (sscanf(entry->d_name, "context-%d-%d", &its_gpu, &pid) != 2 || its_gpu != gpu || !alive(pid)) continue;
    read_file(directory() + "/" + entry->d_name, &found.emplace_back(Usage{pid, 0}).bytes, sizeof(size_t));
  }
  return closedir(folder), found;
}

}  // namespace emu
