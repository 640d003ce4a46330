#include "tests/operations/groups.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/operations/cluster_options.h"
#include "tests/support/cluster.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

/// One worker's place in a group.
struct LocalRank {
  int group;
  int rank;
  int node;
};

using WorkerBody = std::function<void(Worker&, Backend&, const std::string& socket)>;

/// Each daemon's first rank, and then the number of ranks. The first daemons have the most.
std::vector<int> NodeStarts(const GroupOptions& group) {
  std::vector<int> starts = {0};
  for (const int size : group.nodes) starts.push_back(starts.back() + size);
  if (!group.nodes.empty()) return starts;
  const int nodes = group.ranks == 1 ? 1 : TestNodes();
  const int ranks = std::max(group.ranks, nodes);
  for (int node = 1; node <= nodes; ++node) starts.push_back(CeilDiv(node * ranks, nodes));
  return starts;
}

std::vector<LocalRank> LocalRanksOf(const std::vector<GroupOptions>& groups) {
  std::vector<LocalRank> local_ranks;
  for (int group = 0; group < std::ssize(groups); ++group) {
    const std::vector<int> starts = NodeStarts(groups[group]);
    for (int node = 0; node + 1 < std::ssize(starts); ++node) {
      for (int rank = starts[node]; rank < starts[node + 1]; ++rank) {
        local_ranks.push_back({group, rank, node});
      }
    }
  }
  return local_ranks;
}

void RunWorkersAt(Mode mode, const std::vector<std::string>& sockets, absl::Duration time_limit,
                  const WorkerBody& body) {
  unsetenv("EXPERTD_PLACEMENT");
  RunWorkers(static_cast<int>(sockets.size()),
             [&](Worker& worker) {
               const auto device =
                   Backend::Open(mode.cuda() ? BackendKind::kCuda : BackendKind::kCpu);
               if (!device.ok() && mode.cuda() && std::getenv("EXPERTD_REQUIRE_GPU") == nullptr) {
                 GTEST_SKIP() << "skipped: no GPU: " << device.status().message();
               }
               ASSERT_OK(device);
               body(worker, **device, sockets[worker.rank()]);
             },
             {.time_limit = time_limit, .may_kill = !mode.cuda()});
}

void Stop(Daemon& daemon) {
  if (testing::Test::HasFailure()) ADD_FAILURE() << "a daemon's log:\n" << daemon.Log();
  EXPECT_OK(daemon.Stop());
}

void RunBesideDaemons(Mode mode, const std::vector<LocalRank>& local_ranks, const WorkerBody& body,
                      absl::Duration time_limit = WorkerOptions().time_limit) {
  const int nodes = std::ranges::max(local_ranks, {}, &LocalRank::node).node + 1;
  if (nodes == 1) {
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Daemon> daemon, Daemon::Start());
    RunWorkersAt(mode, std::vector(local_ranks.size(), daemon->socket()), time_limit, body);
    return Stop(*daemon);
  }
  ClusterOptions options{.flags = WordsFor(0, "EXPERTD_TEST_DAEMON_FLAGS")};
  options.prefix = [](int node) { return WordsFor(node, "EXPERTD_TEST_DAEMON_PREFIX"); };
  if (!WordsFor(0, "EXPERTD_TEST_DAEMON_HOST").empty()) {
    options.host = [](int node) { return WordsFor(node, "EXPERTD_TEST_DAEMON_HOST")[0]; };
  }
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Start(nodes, options));
  std::vector<std::string> sockets;
  for (const LocalRank& local : local_ranks) sockets.push_back(cluster->node(local.node).socket());
  RunWorkersAt(mode, sockets, time_limit, body);
  for (int node = 0; node < nodes; ++node) Stop(cluster->node(node));
}

expertd_join_options JoinOptions(Mode mode, const GroupOptions& group, int rank,
                                 const std::string& socket, const char* name) {
  return {.socket = socket.c_str(),
          .group = name,
          .rank = rank,
          .ranks = NodeStarts(group).back(),
          .backend = mode.backend,
          .placement = mode.placement,
          .entry = mode.entry,
          .sms = group.sms,
          .slot_bytes = group.slot_bytes,
          .heap_bytes = group.arena_bytes,
          .timeout_ms = absl::ToInt64Milliseconds(group.timeout),
          .park_after_us = group.park_after_us,
          .first_sequence = group.first_sequence,
          .staging_bytes = group.staging_bytes,
          .policy = group.policy,
          .pipe_depth = group.pipe_depth,
          .pipe_bytes = group.pipe_bytes,
          .high_throughput_only = TestsHighThroughput() ? 1 : 0};
}

/// Joins `groups[index]` as the rank `id`, runs `body`, and leaves.
void TakePart(Worker& worker, Backend& device, const std::string& socket, Mode mode,
              const std::vector<GroupOptions>& groups, int index, int id, const Body& body) {
  const GroupOptions& group = groups[index];
  const std::vector<int> starts = NodeStarts(group);
  const std::string name = absl::StrCat("group-", index);
  // A short timeout must not have to cover the start of the other workers.
  ASSERT_TRUE(worker.Meet());
  const auto options = JoinOptions(mode, group, id, socket, name.c_str());
  ASSERT_OK_AND_ASSIGN(const auto rank, Rank::Join(worker, device, mode, options));
  if (mode.doorbell()) {
    EXPECT_EQ(rank->group().info().placement, mode.placement);
  }
  EXPECT_EQ(rank->group().info().nodes, std::ssize(starts) - 1);
  if (group.policy == EXPERTD_POLICY_FAIL) rank->set_summing_nodes(starts);
  body(*rank);
  EXPECT_OK(rank->Leave());
}

}  // namespace

void RunGroups(Mode mode, const std::vector<GroupOptions>& groups, const Body& body) {
  RunBesideDaemons(mode, LocalRanksOf({groups.front()}),
                   [&](Worker& worker, Backend& device, const std::string& socket) {
                     for (int index = 0; index < std::ssize(groups); ++index) {
                       ASSERT_NO_FATAL_FAILURE(TakePart(worker, device, socket, mode, groups, index,
                                                        worker.rank(), body));
                     }
                   });
}

void RunSideBySide(Mode mode, const std::vector<GroupOptions>& groups, absl::Duration time_limit,
                   const std::function<void(Rank&, int group)>& body) {
  const std::vector<LocalRank> local_ranks = LocalRanksOf(groups);
  const auto attach = [&](Worker& worker, Backend& device, const std::string& socket) {
    const LocalRank& local = local_ranks[worker.rank()];
    TakePart(worker, device, socket, mode, groups, local.group, local.rank,
             [&](Rank& rank) { body(rank, local.group); });
  };
  RunBesideDaemons(mode, local_ranks, attach, time_limit);
}

void RunUnjoined(Mode mode, const std::function<void(expertd_join_options)>& body) {
  const GroupOptions alone = {.ranks = 1};
  RunBesideDaemons(mode, LocalRanksOf({alone}), [&](Worker&, Backend&, const std::string& socket) {
    body(JoinOptions(mode, alone, 0, socket, "alone"));
  });
}

}  // namespace expertd::test
