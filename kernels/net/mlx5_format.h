// The bytes that an mlx5 NIC reads and writes, as 64-bit words. The NIC is big-endian.
#pragma once

#include "kernels/abi/portable.h"

namespace expertd::mlx5 {

EXPERTD_HD uint64_t SwapBytes(uint64_t word) {
#ifdef __CUDA_ARCH__
  constexpr unsigned kReversed = 0x0123;
  return uint64_t{__byte_perm(static_cast<uint32_t>(word), 0, kReversed)} << 32 |
         __byte_perm(static_cast<uint32_t>(word >> 32), 0, kReversed);
#else
  return __builtin_bswap64(word);
#endif
}

/// Two big-endian fields side by side.
EXPERTD_HD uint64_t Fields(uint32_t first, uint32_t second) {
  return SwapBytes(uint64_t{first} << 32 | second);
}

/// The NIC counts WQEs in 16 bits.
constexpr uint64_t kCounterMask = 0xffff;

enum class Opcode : uint32_t { kNop = 0x00, kWrite = 0x08, kFetchAdd = 0x12 };

/// A place in registered memory.
struct Address {
  uint64_t address;
  uint32_t key;

  EXPERTD_HD Address operator+(uint64_t offset) const { return {address + offset, key}; }
};

struct Work {
  Opcode opcode;
  Address remote;
  /// The source of an RDMA write, or where a fetch-and-add leaves the old value.
  Address local;
  /// The bytes of a write, or what is added.
  uint64_t amount;
};

/// A WQE: one slot of a send queue. Its first word is also what is written to the NIC's doorbell.
struct alignas(64) Request {
  uint64_t words[8];
};

/// Encodes WQE number `ticket` of the queue pair `pair`. With `completes`, it asks for a CQE.
EXPERTD_HD Request Encode(const Work& work, uint32_t pair, uint64_t ticket, bool completes) {
  constexpr uint32_t kCompletionWanted = 8;
  Request request{};
  uint32_t segments = 1;
  if (work.opcode != Opcode::kNop) {
    request.words[2] = SwapBytes(work.remote.address);
    request.words[3] = Fields(work.remote.key, 0);
  }
  if (work.opcode == Opcode::kWrite) {
    segments = 3;
    request.words[4] = Fields(static_cast<uint32_t>(work.amount), work.local.key);
    request.words[5] = SwapBytes(work.local.address);
  } else if (work.opcode == Opcode::kFetchAdd) {
    segments = 4;
    request.words[4] = SwapBytes(work.amount);
    request.words[6] = Fields(sizeof(uint64_t), work.local.key);
    request.words[7] = SwapBytes(work.local.address);
  }
  const auto index = static_cast<uint32_t>(ticket & kCounterMask);
  request.words[0] = Fields(index << 8 | static_cast<uint32_t>(work.opcode), pair << 8 | segments);
  request.words[1] = Fields(completes ? kCompletionWanted : 0, 0);
  return request;
}

/// A queue pair's doorbell record after `posted` WQEs. Its first half counts receives.
EXPERTD_HD uint64_t DoorbellRecord(uint64_t posted) {
  return Fields(0, static_cast<uint32_t>(posted & kCounterMask));
}

/// The one CQE of a collapsed completion queue, which the NIC overwrites.
struct alignas(64) Completion {
  /// A CQE filled with this byte shows no error and no completed WQE.
  static constexpr uint8_t kBlank = 0xff;

  uint8_t unused[54];
  uint8_t vendor_syndrome;
  uint8_t syndrome;
  /// Holds both the WQE counter and the CQE's opcode, so one load reads them consistently.
  uint64_t tail;
};

EXPERTD_HD bool IsError(uint64_t tail) {
  constexpr uint64_t kRequesterError = 13;
  constexpr uint64_t kResponderError = 14;
  const uint64_t kind = tail >> 60;
  return kind == kRequesterError || kind == kResponderError;
}

/// How many WQEs have completed, given that `known` had before `tail` was read. If the 16-bit
/// counter has gone all the way round since, the result is too small, which is safe.
EXPERTD_HD uint64_t Widen(uint64_t known, uint64_t tail) {
  const uint64_t last = SwapBytes(tail) >> 16;
  return known + ((last + 1 - known) & kCounterMask);
}

}  // namespace expertd::mlx5
