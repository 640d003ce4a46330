// What kernels keep for traces and metrics. record.h writes it.
#pragma once

#include "kernels/abi/command.h"

namespace expertd {

/// One command that has ended. Times are on the clock of the device that ran it.
struct alignas(32) Record {
  /// Both halves of a record end in a tag, the low bits of its number, which exposes a torn copy.
  static constexpr int kTagBits = 16;

  uint64_t began_ns;
  /// The sequence number, and below it the tag.
  uint64_t sequence;
  uint64_t ended_ns;
  /// A RecordedCommand, and below it the tag.
  uint64_t command;
};

/// What a Record says of its command, in 48 bits.
struct RecordedCommand {
  Op op;
  Phase phase;
  bool failed;
  int32_t tokens;

  EXPERTD_HD uint64_t Pack() const {
    return static_cast<uint64_t>(tokens) << 8 | static_cast<uint32_t>(op) |
           static_cast<uint32_t>(phase) << 4 | (failed ? 0x80U : 0U);
  }
  static RecordedCommand Unpack(uint64_t word) {
    return {static_cast<Op>(word & 0xf), static_cast<Phase>(word >> 4 & 3), (word & 0x80) != 0,
            static_cast<int32_t>(word >> 8 & 0x7fffffff)};
  }
};

/// Sums over the commands of one kind. A split operation counts once, with the time of both halves.
struct OpTotals {
  uint64_t successes;
  uint64_t failures;
  uint64_t busy_ns;
  uint64_t tokens;
};

/// What a block keeps from the start of a command.
struct RecordStart {
  uint64_t number;
  uint64_t began_ns;
};

/// A rank's records. They lie in its window, where a kernel writes cheaply, and outlast a reset.
struct Records {
  static constexpr int kKept = 4096;
  static constexpr int kOps = 8;

  /// By lane: the number of the next record, from 1. While it is 0, nothing is recorded.
  alignas(128) uint64_t next[kLanes];
  /// The experts of the group in the last dispatch.
  uint64_t experts;
  /// By Op.
  OpTotals totals[kOps];
  /// By expert of this rank, from its first: the rows that dispatches have delivered.
  uint64_t expert_tokens[kMaxExperts];
  /// By lane: record n is at n % kKept.
  Record kept[kLanes][kKept];
};

/// The engine's copy of its rank's records, on the board, where hosts read it without a device.
/// Kernels never touch it: a write across PCIe would hold up the end of each operation.
struct RecordsCopy {
  struct Link {
    uint64_t put_bytes;
    uint64_t puts;
    uint64_t signals;
  };

  /// A host adds 1 and wakes the engine by futex, to have the copy made now.
  uint64_t asked;
  /// The value of `asked` before the last complete copy.
  uint64_t answered;
  /// Odd while the engine writes what follows.
  uint64_t version;
  /// By peer, and summed over resets: Control::waited_ns, and what the transport has sent.
  uint64_t waited_ns[kMaxRanks];
  Link links[kMaxRanks];
  Records records;
};

}  // namespace expertd
