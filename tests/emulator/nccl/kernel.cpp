// Collectives go round a ring in rank order, as NCCL's do. That decides who waits for whom, who notices a lost peer,
// and whom an abort reaches. Only bytes travel, so nothing notices a mismatch.
#include <cstring>

#include "operation.h"
#include "transport.h"

namespace emu::nccl {
namespace {

constexpr size_t SLICE_BYTES = PIPE_BYTES / 2;  // every rank of a ring can send one before any receives

struct Slice {
  size_t offset, bytes;
};

class Collective {
 public:
  Collective(const Operation& op, Transport& transport) : op(op), comm(*op.comm), transport(transport) {}

  void run() {
    size_t stride = op.kind == ALL_REDUCE ? SLICE_BYTES * comm.size : SLICE_BYTES;
    for (size_t offset = 0; offset < op.bytes(); offset += stride) run({offset, std::min(stride, op.bytes() - offset)});
  }

 private:
  void run(Slice slice) {
    const char* input = op.input + slice.offset;
    char* output = op.output + slice.offset;
    switch (op.kind) {
      case ALL_REDUCE:
        reduce_scatter(slice, op.output + share(slice, comm.rank).offset);
        return all_gather(slice);
      case REDUCE_SCATTER:
        return reduce_scatter(slice, output);
      case ALL_GATHER:
        copy(op.output + share(slice, comm.rank).offset, input, slice.bytes);
        return all_gather(slice);
      case REDUCE:
        return reduce(slice, comm.previous() == op.peer, comm.rank == op.peer, output);
      default:
        comm.rank == op.peer ? copy(output, input, slice.bytes) : receive(output, slice.bytes);
        if (comm.next() != op.peer) send(output, slice.bytes);
    }
  }

  // The part of a slice that belongs to a rank, which is counted round the ring.
  Slice share(Slice slice, int rank) const {
    rank = (rank + comm.size) % comm.size;
    if (op.kind != ALL_REDUCE) return {rank * op.bytes() + slice.offset, slice.bytes};
    size_t element = size_of(op.type), each = (slice.bytes / element + comm.size - 1) / comm.size * element;
    size_t start = std::min(rank * each, slice.bytes);
    return {slice.offset + start, std::min(each, slice.bytes - start)};
  }

  void reduce_scatter(Slice slice, char* output) {
    for (int step = 1; step <= comm.size; step++)
      reduce(share(slice, comm.rank - step), step == 1, step == comm.size, output);
  }

  void all_gather(Slice slice) {
    for (int step = 0; step < comm.size - 1; step++) {
      Slice known = share(slice, comm.rank - step), wanted = share(slice, comm.rank - step - 1);
      send(op.output + known.offset, known.bytes);
      receive(op.output + wanted.offset, wanted.bytes);
    }
  }

  // Adds this rank's input to the result so far, which the last rank keeps and the others pass on.
  void reduce(Slice slice, bool first, bool last, char* output) {
    values.assign(op.input + slice.offset, op.input + slice.offset + slice.bytes);
    start_reduction(op, values.data(), slice.bytes);
    if (!first) {
      incoming.resize(slice.bytes);
      receive(incoming.data(), slice.bytes);
      combine(op, values.data(), incoming.data(), slice.bytes);
    }
    if (!last) return send(values.data(), slice.bytes);
    finish_reduction(op, values.data(), slice.bytes);
    copy(output, values.data(), slice.bytes);
  }

  void send(char* from, int64_t bytes) {
    transport.complete({{&comm.shared->ring[comm.rank], comm.next(), true, from, bytes}});
  }

  void receive(char* into, int64_t bytes) {
    transport.complete({{&comm.shared->ring[comm.previous()], comm.previous(), false, into, bytes}});
  }

  void copy(char* to, const char* from, size_t bytes) {
    if (bytes && !transport.stopped()) memmove(to, from, bytes);
  }

  const Operation& op;
  Communicator& comm;
  Transport& transport;
  std::vector<char> values, incoming;
};

}  // namespace

// The collectives run one after another, and then all the messages at once.
void run_kernel(const std::vector<Operation>& operations) {
  Transport transport(*operations[0].comm);
  std::vector<Transfer> messages;
  for (auto& op : operations) {
    char* at = op.kind == SEND ? const_cast<char*>(op.input) : op.output;
    if (op.is_message()) messages.push_back({&op.message_pipe(), op.peer, op.kind == SEND, at, (int64_t)op.bytes()});
    else Collective(op, transport).run();
  }
  transport.complete(messages);
}

}  // namespace emu::nccl
