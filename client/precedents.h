#pragma once

#include <array>

#include "kernels/host/prepared.h"

namespace expertd::client {

/// The last low-latency command of each lane, operation and phase that the worker has launched.
///
/// A model's layers repeat one call with other addresses. Outside a graph the host sets their pace,
/// and checking and preparing a command anew would take a third as long as its launch.
/// One thread at a time uses the entries of a lane.
class Precedents {
 public:
  /// Takes a command that has passed CheckCommand() and SettleOverlaps().
  void Add(const View& view, const Command& command, const Prepared& prepared);
  /// Takes any command. Unless the result is null, the command would pass both of those unchanged,
  /// and would be prepared alike for `sms`.
  const Prepared* Find(const Command& command, int sms) const;

 private:
  struct Use {
    Buffer buffer;
    /// The bits that an aligned address does not have.
    uint32_t misaligned;
    uint64_t bytes;
  };

  struct Entry {
    bool HasRoomFor(const Command& other) const;

    /// It has no operation until the entry is first used.
    Command command;
    Prepared prepared;
    /// The buffers that the command has, in their order.
    int used;
    std::array<Use, kBuffers> uses;
  };

  static constexpr int kPhases = 3;
  static constexpr int kNoEntry = -1;
  static int IndexOf(const Command& command);

  std::array<Entry, 2 * kLanes * kPhases> entries_{};
};

}  // namespace expertd::client
