// NCCL connects lazily: at the first collective, and at the first message each way. The ranks arrange that over
// sockets, even on one host.
#include <chrono>
#include <thread>

#include "operation.h"

namespace emu::nccl {
namespace {

// This rank's side of the ring, or of a pipe for messages.
std::atomic<Stage>& own_stage(const Operation& op) {
  if (!op.is_message()) return op.comm->me().ring;
  return op.kind == SEND ? op.message_pipe().sender : op.message_pipe().receiver;
}

bool peers_reached(const Operation& op, Stage stage) {
  if (!op.is_message()) return op.comm->everyone([&](Member& member) { return member.ring >= stage; });
  return (op.kind == SEND ? op.message_pipe().receiver : op.message_pipe().sender) >= stage;
}

// A peer that is gone refuses the connection. NCCL tries again with growing pauses, 59.5 s in all by default.
ncclResult_t retry_in_vain(const Communicator& comm, int peer) {
  static long retries = setting("NCCL_SOCKET_RETRY_CNT", 34), pause = setting("NCCL_SOCKET_RETRY_SLEEP_MSEC", 100);
  for (long retry = 1; retry <= retries; retry++) {
    std::this_thread::sleep_for(std::chrono::milliseconds(retry * pause));
    if (comm.aborted) return ncclInternalError;
  }
  return report(ncclRemoteError, "socketPollConnect: connect to rank " + std::to_string(peer) +
                                     " returned Connection refused, exceeded error retry count after " +
                                     std::to_string(retries + 1) + " attempts");
}

}  // namespace

ncclResult_t connect(const std::vector<Operation>& operations) {
  Communicator& comm = *operations[0].comm;
  std::vector<const Operation*> unconnected;
  for (auto& op : operations) {
    if (own_stage(op) == CONNECTED) continue;
    unconnected.push_back(&op);
    for (int peer : op.is_message() ? std::vector{op.peer} : std::vector{comm.previous(), comm.next()})
      if (comm.member(peer).gone()) return comm.aborted ? ncclInternalError : retry_in_vain(comm, peer);
  }
  // From here on the rank only listens, so a peer that goes now is not noticed.
  for (Stage stage : {CALLED, ANSWERED}) {
    for (auto* op : unconnected) own_stage(*op) = stage;
    for (auto* op : unconnected) poll([&] { return peers_reached(*op, stage) || comm.aborted; });
    if (comm.aborted) return ncclInternalError;
  }
  for (auto* op : unconnected) own_stage(*op) = CONNECTED;
  return ncclSuccess;
}

}  // namespace emu::nccl
