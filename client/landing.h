#pragma once

#include <span>

#include "absl/time/time.h"
#include "client/streams.h"

namespace expertd::client {

/// The host's wait for the results that a count writes to host memory.
///
/// A kernel writes each word once, so the host polls the words. Polling needs no event, and does
/// not wait for work that is queued after the count.
class Landing {
 public:
  /// Prepares `room` for a count, which must be the only one under way.
  void Clear(std::span<int32_t> room, int sources, int experts);
  /// Spins until the count has written all its results or `stream` is idle, and returns true.
  /// Returns false after `limit`.
  absl::StatusOr<bool> Await(Streams& streams, Stream stream, absl::Duration limit);

  std::span<int32_t> by_source() const { return words_.first(sources_); }
  std::span<int32_t> by_expert() const { return words_.subspan(sources_); }

 private:
  bool HaveLanded() const;

  std::span<int32_t> words_;
  int sources_ = 0;
};

}  // namespace expertd::client
