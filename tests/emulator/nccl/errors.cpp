// The last error's text, which is one for the whole process, and a communicator's asynchronous error.
#include <mutex>

#include "communicator.h"

namespace emu::nccl {

static char last_message[1024];

ncclResult_t report(ncclResult_t error, const std::string& message) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  return snprintf(last_message, sizeof last_message, "%s", message.c_str()), error;
}

ncclResult_t report_closed_connection(int peer) {
  return report(ncclRemoteError, "socketProgress: Connection closed by remote peer rank " + std::to_string(peer));
}

}  // namespace emu::nccl

extern "C" {

const char* ncclGetLastError(ncclComm_t) { return emu::nccl::last_message; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  auto comm = emu::nccl::lookup(handle);
  return *error = comm ? comm->async_error.load() : ncclSuccess, ncclSuccess;
}

}  // extern "C"
