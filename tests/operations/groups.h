// Starts daemons and workers, and joins the workers to groups.
#pragma once

#include <functional>
#include <vector>

#include "tests/operations/rank.h"

namespace expertd::test {

struct GroupOptions {
  int ranks = 3;
  int sms = 2;
  uint64_t slot_bytes = 4 << 20;
  /// The size of the heap, and of each other kind of memory.
  uint64_t arena_bytes = 128 << 20;
  absl::Duration timeout = absl::Seconds(20);
  int64_t park_after_us = 0;
  uint64_t first_sequence = 0;
  /// The ranks of each daemon. Empty means as cluster_options.h says.
  std::vector<int> nodes;
  expertd_policy policy = EXPERTD_POLICY_FAIL;
  uint64_t pipe_bytes = 0;
  int pipe_depth = 0;
  uint64_t staging_bytes = 0;
};

using Body = std::function<void(Rank&)>;

/// Starts the daemons and one worker process for each rank. They join each of `groups` in turn, all
/// of the same size, run `body`, and leave. On CUDA without a GPU it skips the test.
void RunGroups(Mode mode, const std::vector<GroupOptions>& groups, const Body& body);

/// The same, but the groups run at once on the same daemons, each with workers of its own. `body`
/// gets the group's index. Worker::Meet() waits for the workers of all groups.
void RunSideBySide(Mode mode, const std::vector<GroupOptions>& groups, absl::Duration time_limit,
                   const std::function<void(Rank&, int group)>& body);

/// Runs `body` in a worker that has joined nothing, with options for a group of one.
void RunUnjoined(Mode mode, const std::function<void(expertd_join_options)>& body);

}  // namespace expertd::test
