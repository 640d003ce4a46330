#pragma once

#include "kernels/abi/window.h"

namespace expertd {

/// What a doorbell kernel is launched with.
struct Ringing {
  /// Its buffers are references to regions, not addresses.
  Command command;
  int32_t lane;
  Protocol protocol;
  /// The buffers' addresses in the worker, for marking the results of a command that is not served.
  uint64_t addresses[kBuffers];
  /// Not 0, and the same for a command that `starts` and for its receive half.
  uint64_t fingerprint;
  /// Unless it is 0, it goes to Board::ended once the engine, when next idle, will have done with
  /// the command. Only then may the worker ask it to close the command's regions.
  uint64_t ticket;

  /// Whether a CUDA graph starts the kernel beside the previous one. See Knocker.
  EXPERTD_HD bool starts_early() const {
    return protocol == kLowLatency && command.phase != Phase::kReceive;
  }
};

}  // namespace expertd
