#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/abi/atomics.h"
#include "kernels/abi/board.h"

namespace expertd {

/// Reports a masked rank's mismatch or corruption as Cause::kMasked. A rank that wakes up masked
/// may find later operations in its slots, which is no fault of its peers.
inline Failure AllowForMask(Failure failure, const Board& board, int rank) {
  const bool masked = LoadAcquire(board.abort) == static_cast<uint64_t>(Abort::kMasked);
  const Cause cause = failure.fault.cause;
  if (masked && (cause == Cause::kCorrupt || cause == Cause::kMismatch)) {
    failure.fault = {Cause::kMasked, rank, rank};
  }
  return failure;
}

/// Adds what the daemon has written on the board about the loss of the group or of the rank.
inline absl::Status WithDetail(const absl::Status& status, const Board& board) {
  std::string text;
  for (const char& byte : board.detail) {
    const char c = __atomic_load_n(&byte, __ATOMIC_ACQUIRE);
    if (c == '\0') break;
    // Keep only ASCII: the text may be cut within a UTF-8 character, and a worker can write it.
    text += c >= ' ' && c <= '~' ? c : '?';
  }
  if (text.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), ". The daemon found: ", text)};
}

}  // namespace expertd
