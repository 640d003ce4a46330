#pragma once

#include <cstdint>
#include <filesystem>

#include "cli/doctor/finding.h"

namespace expertd::cli {

struct NicFacts {
  std::filesystem::path sysfs = "/sys/class/infiniband";
  /// Where the device files are, without which a container sees NICs that it cannot open.
  std::filesystem::path devices = "/dev/infiniband";
  /// RLIMIT_MEMLOCK; the greatest value where there is none, or it does not bind the process.
  uint64_t lockable_bytes;
};

/// The RDMA ports, their GIDs, and the limit on locked memory.
Findings CheckNics(const NicFacts& facts);

/// The warnings, among the lines of `expertd --probe`, of the transport that `auto` would take.
Findings FindSlowPaths(const std::string& probe_lines);

/// A warning if the GPUs have NVLink to those of other hosts, which the driver's IMEX channels
/// show.
Findings CheckNvlinkDomain(
    const std::filesystem::path& channels = "/dev/nvidia-caps-imex-channels");

}  // namespace expertd::cli
