#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <span>

#include "tests/protocol/local_group.h"

namespace expertd::test {

inline std::span<Unit> MarkedPart(const View& view, int parity, int source) {
  const WindowLayout& layout = view.layout;
  return {At<Unit>(view.window(view.rank),
                   layout.inbox_offset(0, parity, source) + layout.packet_bytes()),
          layout.marked_bytes() / sizeof(Unit)};
}

/// A unit that stayed behind would pass for one of a later step.
inline void ExpectEmptyInbox(const LocalRank& rank, int source) {
  for (int parity = 0; parity < kDepth; ++parity) {
    EXPECT_TRUE(
        std::ranges::all_of(MarkedPart(rank.view(), parity, source),
                            [](const Unit& unit) { return (unit.words[0] | unit.words[1]) == 0; }))
        << "rank " << rank.rank() << " keeps a unit of rank " << source;
  }
}

inline void ExpectEmptyInboxes(LocalGroup& group) {
  const int ranks = group[0].view().ranks();
  for (int pair = 0; pair < ranks * ranks; ++pair)
    ExpectEmptyInbox(group[pair / ranks], pair % ranks);
}

}  // namespace expertd::test
