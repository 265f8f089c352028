// Reductions, for each of NCCL's types.
#include <bit>
#include <span>

#include "operation.h"

namespace emu::nccl {

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Body>
static void with_type(ncclDataType_t type, Body body) {
  switch (type) {
    case ncclInt8: return body(int8_t(0));
    case ncclInt32: return body(int32_t(0));
    case ncclUint32: return body(uint32_t(0));
    case ncclInt64: return body(int64_t(0));
    case ncclUint64: return body(uint64_t(0));
    case ncclFloat16: return body(_Float16(0));
    case ncclFloat32: return body(float(0));
    case ncclFloat64: return body(double(0));
    case ncclBfloat16: return body(BFloat16(0));
    default: return body(uint8_t(0));
  }
}

double read_scalar(ncclDataType_t type, const char* at) {
  double value;
  with_type(type, [&]<class T>(T) { value = *(const T*)at; });
  return value;
}

void start_reduction(const Operation& op, char* values, size_t bytes) {
  if (!op.factor) return;
  with_type(op.type, [&, factor = op.factor()]<class T>(T) {
    for (T& value : std::span((T*)values, bytes / sizeof(T))) value = T(value * factor);
  });
}

void combine(const Operation& op, char* values, const char* others, size_t bytes) {
  with_type(op.type, [&]<class T>(T) {
    const T* other = (const T*)others;
    for (T& a : std::span((T*)values, bytes / sizeof(T))) {
      T b = *other++;
      if (op.reduction == ncclMax || op.reduction == ncclMin) a = (a < b) == (op.reduction == ncclMax) ? b : a;
      else a = op.reduction == ncclProd ? T(a * b) : T(a + b);
    }
  });
}

void finish_reduction(const Operation& op, char* values, size_t bytes) {
  if (op.reduction != ncclAvg) return;
  with_type(op.type, [&]<class T>(T) {
    for (T& value : std::span((T*)values, bytes / sizeof(T))) value = T(value / op.comm->size);
  });
}

}  // namespace emu::nccl
