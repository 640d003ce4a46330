// What the operator can choose.
#pragma once

#include <cstdint>
#include <string>

#include "daemon/transport/common/transport.h"

namespace expertd::gin {

constexpr char kLibraryOption[] = "gin-library";
constexpr char kDepthOption[] = "gin-queue-depth";

struct Settings {
  std::string library = "libnccl.so.2";
  /// That of GDAKI, the shorter of NCCL's own backends.
  uint32_t queue_depth = 128;

  /// NCCL has no call that gives a queue's depth, so this also reads the variables that lower it.
  static absl::StatusOr<Settings> From(const TransportOptions& options);
};

}  // namespace expertd::gin
