#pragma once

#include <span>
#include <vector>

#include "kernels/host/backend.h"

namespace expertd {

/// The windows of a node, side by side in one process. Their addresses never change, so captured
/// graphs outlast the ranks that come and go.
///
/// The supervisor gives each window an id, which is never 0. A rank that has no window yet has the
/// id 0 and a stand-in mapping, because kernels also write to absent ranks.
class WindowMap {
 public:
  /// `files` has a descriptor for each of `ids` that is not 0.
  static absl::StatusOr<WindowMap> Create(Backend& backend, std::span<const uint64_t> ids,
                                          std::span<const Fd> files, uint64_t window_bytes);

  /// Maps the windows whose ids are new. No kernel of the group may run in this process meanwhile.
  absl::Status Update(std::span<const uint64_t> ids, std::span<const Fd> files);

  std::byte* start() const { return mapping_.get(); }
  const std::vector<uint64_t>& ids() const { return ids_; }

 private:
  Backend* backend_ = nullptr;
  uint64_t window_bytes_ = 0;
  std::vector<uint64_t> ids_;
  Mapping mapping_;
};

}  // namespace expertd
