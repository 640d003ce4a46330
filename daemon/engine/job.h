#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/engine/device.h"
#include "daemon/engine/region_table.h"
#include "kernels/protocol/doorbell_kernel.h"

namespace expertd {

/// A Launch that has passed every check.
struct Job {
  struct Write {
    std::byte* to;
    std::string data;
  };

  /// The command, with its buffers resolved to addresses.
  Command command{};
  /// The command as the doorbell carries it, for the daemon placement.
  Ringing ringing{};
  int sms = 0;
  std::vector<Write> writes;
  uint64_t write_bytes = 0;
  std::vector<std::span<const std::byte>> reads;
};

/// Checks a request against the rank's memory. It takes the payloads out of `request`.
absl::StatusOr<Job> PrepareJob(const Device& device, const RegionTable& table,
                               v1::LaunchRequest& request);

/// Runs the writes, the command and the reads on `stream`, and waits for them. An error means that
/// the device has failed. A failure of the operation itself is posted on the board.
absl::Status RunJob(const Device& device, const Job& job, Stream stream, wire::Reply& reply);

}  // namespace expertd
