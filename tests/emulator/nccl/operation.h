// One call of a collective, a send or a receive.
#pragma once
#include "communicator.h"

namespace emu::nccl {

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECEIVE };

inline size_t size_of(ncclDataType_t type) {
  constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the order of ncclDataType_t
  return SIZES[type];
}

struct Operation {
  Kind kind;
  std::shared_ptr<Communicator> comm;
  cudaStream_t stream;
  const char* input;
  char* output;
  size_t count;
  ncclDataType_t type;
  int peer;  // or the root
  ncclRedOp_t reduction;
  std::function<double()> factor;  // of a PreMulSum

  size_t bytes() const { return count * size_of(type); }
  bool is_message() const { return kind == SEND || kind == RECEIVE; }
  Pipe& message_pipe() const {
    return kind == SEND ? comm->shared->messages[comm->rank][peer] : comm->shared->messages[peer][comm->rank];
  }
};

// arithmetic.cpp. Sizes are in bytes.
double read_scalar(ncclDataType_t type, const char* at);
void start_reduction(const Operation& op, char* values, size_t bytes);
void combine(const Operation& op, char* values, const char* others, size_t bytes);
void finish_reduction(const Operation& op, char* values, size_t bytes);

// connections.cpp. Blocks the host until the peers of these operations, which share a communicator, call too.
ncclResult_t connect(const std::vector<Operation>& operations);

// kernel.cpp. Runs a group's operations on one communicator.
void run_kernel(const std::vector<Operation>& operations);

}  // namespace emu::nccl
