#pragma once

#include <array>
#include <optional>

#include "absl/time/time.h"
#include "daemon/common/board_page.h"
#include "expertd/v1/peer.pb.h"

namespace expertd {

/// Reads one board again and again, and so knows what has stood still on it.
class BoardWatch {
 public:
  explicit BoardWatch(absl::Time now = absl::InfinitePast()) : last_wait_(now) {}

  /// Sets the report's lanes, idle time and timeout.
  void Sample(const BoardPage& page, int ranks, absl::Time now, v1::RankReport& report);

 private:
  /// A word, and when it was last seen to change.
  struct Seen {
    uint64_t value = 0;
    absl::Time changed = absl::InfinitePast();

    bool Update(uint64_t fresh, absl::Time now);
  };

  struct Lane {
    Seen waited;
    Seen finished;
  };

  std::array<Lane, kLanes> lanes_;
  absl::Time last_wait_;
};

/// The board's oldest failure of those that break a group.
std::optional<Failure> FirstBreakingFailure(const Board& board);

}  // namespace expertd
