// Moves one kernel's bytes through the pipes, and knows what an abort or a lost peer does to them.
#pragma once
#include "communicator.h"

namespace emu::nccl {

struct Transfer {
  Pipe* pipe;
  int peer;
  bool sending;
  char* at;
  int64_t left;
};

class Transport {
 public:
  explicit Transport(Communicator& comm) : comm(comm) {}

  // Returns when all are done, or the kernel has stopped. Transfers that share an end of a pipe keep their order.
  void complete(std::vector<Transfer> transfers);
  bool stopped() const { return saw_abort || spoiled(); }

 private:
  bool advance(Transfer& transfer);
  bool network_works(const Transfer& transfer);
  void skip(Transfer& transfer);

  Communicator& comm;
  bool saw_abort = false;
};

}  // namespace emu::nccl
