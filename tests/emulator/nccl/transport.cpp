#include "transport.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <cstring>
#include <set>

namespace emu::nccl {

static void wake(Member& member) {
  member.bell++;
  syscall(SYS_futex, &member.bell, FUTEX_WAKE, INT32_MAX);
}

// Nothing rings for an abort, an assert or a peer's death, so the sleep is short.
static void sleep_until_woken(Member& member, uint32_t last_bell) {
  timespec limit{0, 5'000'000};
  syscall(SYS_futex, &member.bell, FUTEX_WAIT, last_bell, &limit);
}

void Transport::complete(std::vector<Transfer> transfers) {
  while (!stopped()) {
    uint32_t bell = comm.me().bell;
    bool moved = false;
    std::set<std::pair<Pipe*, bool>> busy;
    for (auto& transfer : transfers) {
      if (busy.contains({transfer.pipe, transfer.sending})) continue;
      while (transfer.left && advance(transfer)) moved = true;
      if (transfer.left) busy.insert({transfer.pipe, transfer.sending});
    }
    if (busy.empty()) return;
    if (moved) continue;
    saw_abort = comm.aborted;  // NCCL's kernels look at the flag only while they wait
    if (!saw_abort) sleep_until_woken(comm.me(), bell);
  }
  if (saw_abort)
    for (auto& transfer : transfers) skip(transfer);
}

bool Transport::advance(Transfer& transfer) {
  if (comm.across_network(transfer.peer) && !network_works(transfer)) return false;
  Pipe& pipe = *transfer.pipe;
  auto& position = transfer.sending ? pipe.written : pipe.read;
  int64_t unread = pipe.written - pipe.read, offset = position % PIPE_BYTES;
  int64_t size = std::min({transfer.left, PIPE_BYTES - offset, transfer.sending ? PIPE_BYTES - unread : unread});
  if (size <= 0) return false;
  if (transfer.sending) memcpy(pipe.bytes + offset, transfer.at, size);
  else memcpy(transfer.at, pipe.bytes + offset, size);
  position += size, transfer.at += size, transfer.left -= size;
  return wake(comm.member(transfer.peer)), true;
}

// A proxy thread on the host serves a communicator's sockets, and ends at the abort or at its first error. It does not
// tell the kernel, which goes on waiting. As with TCP, what a lost peer had sent still arrives, and the first write to
// it succeeds.
bool Transport::network_works(const Transfer& transfer) {
  if (comm.aborted || comm.async_error) return false;
  auto would_fail = [&] { return (transfer.pipe->written > transfer.pipe->read) == transfer.sending; };
  // The pipe is read again, since the peer may have finished with it and closed between the first two tests.
  if (!would_fail() || !comm.member(transfer.peer).gone() || !would_fail()) return true;
  comm.async_error = report_closed_connection(transfer.peer);
  return false;
}

// An aborted kernel stops waiting and copying, but still counts its steps as done. A peer on the same host reads those
// counts, and takes what lay in the buffer for data.
void Transport::skip(Transfer& transfer) {
  if (!transfer.left || comm.across_network(transfer.peer)) return;
  (transfer.sending ? transfer.pipe->written : transfer.pipe->read) += transfer.left;
  wake(comm.member(transfer.peer));
}

}  // namespace emu::nccl
