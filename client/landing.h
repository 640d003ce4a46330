#pragma once

#include <span>

#include "absl/time/time.h"
#include "client/streams.h"

namespace expertd::client {

/// Host memory to which a count writes its results, and the host's wait for them.
///
/// A kernel writes each word once, so the host polls the words. Polling needs no event, and does
/// not wait for work that is queued after the count.
class Landing {
 public:
  /// Prepares for a count, which must be the only one under way. The first call allocates.
  absl::Status Clear(Streams& streams, int sources, int experts);
  /// Spins until the count has written all its results or `stream` is idle, and returns true.
  /// Returns false after `limit`.
  absl::StatusOr<bool> Await(Streams& streams, Stream stream, absl::Duration limit);

  std::span<int32_t> by_source() const { return words_.first(sources_); }
  std::span<int32_t> by_expert() const { return words_.subspan(sources_); }

 private:
  bool HaveLanded() const;

  Mapping memory_;
  std::span<int32_t> words_;
  int sources_ = 0;
};

}  // namespace expertd::client
