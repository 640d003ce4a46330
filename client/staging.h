#pragma once

#include "client/regions.h"
#include "kernels/staging/plan.h"

namespace expertd::client {

/// The part of a rank's heap through which buffers pass that its engine cannot see. Each lane has
/// half. Nothing in it outlives a call, not even the send half of a split one.
class StagingArea {
 public:
  /// The start of each lane's half, which must be zero before the lane's first command.
  static constexpr uint64_t kHeadBytes = kHeapAlignment;

  /// The size with which any dispatch or combine of this batch fits, on each lane.
  static absl::StatusOr<uint64_t> BytesFor(const Shape& shape, int ranks, int tokens, int capacity);

  StagingArea(const View& view, std::byte* start, uint64_t bytes);

  uint64_t bytes() const { return bytes_; }
  std::byte* lane_start(int lane) const { return start_ + lane * lane_bytes_; }

  /// Points the `unseen` buffers of a checked command into its lane's half, and plans their copies.
  /// The command's buffers are addresses. It makes no allocation unless it refuses.
  absl::Status Plan(BufferSet unseen, Command& command, Staging& staging) const;

 private:
  const View view_;
  std::byte* const start_;
  const uint64_t bytes_;
  const uint64_t lane_bytes_;
};

}  // namespace expertd::client
