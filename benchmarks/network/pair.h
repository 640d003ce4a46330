#pragma once

#include "benchmarks/network/rig.h"
#include "reference/dispatch.h"

namespace expertd::bench {

/// One rank's buffers for a decode dispatch and its combine, with the arguments that `deep_ep`
/// gives.
class Pair {
 public:
  static absl::StatusOr<Pair> Create(const Rig& rig, const reference::Batch& batch, int rank);

  /// Queues both operations, each as one call or as a send half and its hook.
  absl::Status Run(bool hooks) const;
  /// Overwrites the outputs, so that Check() sees only what later calls write.
  absl::Status Poison() const;
  absl::Status Check() const;

 private:
  Pair(const Rig& rig, const reference::Batch& batch, int rank);

  uint64_t BytesOf(const Command& command, Buffer buffer) const;
  absl::Status Provide(Command& command, Buffer buffer, const void* contents = nullptr);
  absl::Status Copy(void* to, const void* from, uint64_t bytes) const;
  absl::StatusOr<std::vector<std::byte>> Download(const Command& command, Buffer buffer) const;

  const Rig& rig_;
  const reference::Batch& batch_;
  const int rank_;
  const reference::Plan plan_;
  Command dispatch_{};
  Command combine_{};
  std::vector<Mapping> memory_;
};

}  // namespace expertd::bench
