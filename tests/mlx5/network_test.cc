// The host's side of the transport, with the model in place of rdma-core's libraries.
#include "daemon/transport/mlx5/network.h"

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>
#include <future>

#include "base/clock.h"
#include "daemon/transport/mlx5/mlx5.h"
#include "kernels/cpu/team.h"

namespace expertd::test::mlx5 {
namespace {

using expertd::mlx5::Network;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr WindowLayout kLayout{.ranks = 3, .slot_bytes = 256 << 10, .nodes = 3};

/// A rank, which has only its own window.
struct Node {
  Node(int rank, const TransportOptions& options, const WindowLayout& layout = kLayout)
      : window(backend->Allocate(layout.bytes()).value()),
        view{.window_bytes = layout.bytes(), .layout = layout, .board = board.get()} {
    const int locals = layout.ranks / layout.nodes;
    board->timeout_ns = 60'000'000'000;
    view.rank = view.ranks_before = rank;
    view.SetWindows(window.get());
    view.ranks_before = rank - rank % locals;
    view.ranks_behind = layout.ranks - locals - view.ranks_before;
    std::memset(window.get(), 0, layout.bytes());
    const auto on_error = [this](int peer, const absl::Status& status) {
      errors.emplace_back(peer, status.message());
      failed.Notify();
    };
    network = Network::Open({*backend, view, *board, -1, options, "", on_error}, *poster).value();
  }

  void Put(int lane, int peer, uint64_t to, uint64_t from, uint64_t bytes) {
    EXPECT_FALSE(network->port().Put(team, view, {lane, peer, to, from, bytes}));
  }
  absl::Status Flush() const { return network->Flush(SteadyNow() + absl::Minutes(1)); }
  std::string AwaitError(int peer) {
    if (!failed.WaitFor(absl::Minutes(1))) return "none";
    EXPECT_EQ(errors[0].first, peer);
    return errors[0].second;
  }

  const std::unique_ptr<Backend> backend = Backend::Open(BackendKind::kCpu).value();
  const Mapping window;
  const std::unique_ptr<Board> board = std::make_unique<Board>();
  View view;
  cpu::Team team{nullptr};
  std::vector<std::pair<int, std::string>> errors;
  Notification failed;
  const std::unique_ptr<expertd::mlx5::Poster> poster = expertd::mlx5::CpuPoster();
  std::unique_ptr<Network> network;
};

class Mlx5Network : public testing::Test {
 protected:
  void TearDown() override {
    for (const char* name :
         {"BOND", "FAIL", "INFINIBAND", "LOSE", "PARTITION", "PATH_MTU", "RAIL"}) {
      unsetenv((std::string("EXPERTD_MLX5_MODEL_") + name).c_str());
    }
    unsetenv("NCCL_IB_PKEY");
  }

  /// Calls `before(rank)` before it opens each rank's NIC.
  void Open(
      const WindowLayout& layout = kLayout, const std::function<void(int)>& before = [](int) {}) {
    setenv("EXPERTD_MLX5_MODEL_SEED", "3", 1);
    nodes_.resize(layout.ranks);
    endpoint_addresses_.resize(layout.ranks);
    for (int rank = 0; rank < layout.ranks; ++rank) {
      before(rank);
      nodes_[rank] = std::make_unique<Node>(rank, TransportOptions{{"mlx5-depth", "64"}}, layout);
      endpoint_addresses_[rank] = nodes_[rank]->network->endpoint_address();
    }
  }
  std::future<absl::Status> Start(int rank, absl::Duration limit = absl::Minutes(1)) {
    return std::async(std::launch::async, [this, rank, limit] {
      return nodes_[rank]->network->Connect(endpoint_addresses_, SteadyNow() + limit);
    });
  }
  /// Connects all ranks that have an address at once, and gives each one's result as text.
  std::vector<std::string> Join(absl::Duration limit = absl::Minutes(1)) {
    std::vector<std::future<absl::Status>> joins;
    for (int rank = 0; rank < std::ssize(nodes_); ++rank) {
      if (!endpoint_addresses_[rank].empty()) joins.push_back(Start(rank, limit));
    }
    std::vector<std::string> results;
    results.reserve(joins.size());
    for (auto& join : joins) results.push_back(join.get().ToString());
    return results;
  }
  void Connect() {
    Open();
    ASSERT_THAT(Join(), testing::Each("OK"));
  }

  /// The port of a bond that each of a rank's queue pairs gets, in the order of their connection.
  std::vector<int> AffinitiesOf(int rank) {
    void* model = dlopen("libmlx5.so.1", RTLD_NOW | RTLD_NOLOAD);
    std::vector<int>& affinities =
        *reinterpret_cast<std::vector<int>* (*)()>(dlsym(model, "expertd_mlx5_model_affinities"))();
    dlclose(model);
    affinities.clear();
    // It connects its queue pairs, and then gives up on its peers at once.
    EXPECT_TRUE(absl::IsDeadlineExceeded(Start(rank, absl::ZeroDuration()).get()));
    return affinities;
  }

  /// Rank 1 sends to the ranks on both sides of it, on both lanes, more than a queue holds.
  void CheckDelivery() {
    constexpr uint64_t kBytes = 100'000;
    constexpr uint64_t kSignals = 200;
    Node& sender = *nodes_[1];
    const uint64_t from = kLayout.network_end() - kBytes;
    for (uint64_t i = 0; i < kBytes; ++i) sender.window.get()[from + i] = std::byte(i % 251);
    for (const int peer : {0, 2}) {
      for (int lane = 0; lane < kLanes; ++lane) {
        sender.Put(lane, peer, kLayout.slot_offset(lane, 0, 1), from, kBytes);
        const int index = SignalIndex(lane, Signal::kNodeBatch, 1);
        for (uint64_t i = 1; i <= kSignals; ++i) {
          ASSERT_FALSE(sender.network->port().Raise(sender.team, sender.view,
                                                    {lane, peer, index, i << 32, 1UL << 32}));
        }
      }
    }
    ASSERT_EQ(sender.Flush(), absl::OkStatus());
    for (const int peer : {0, 2}) {
      const Node& node = *nodes_[peer];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int index = SignalIndex(lane, Signal::kNodeBatch, 1);
        EXPECT_EQ(node.network->port().ReadSignal(node.view, lane, 1, index), kSignals << 32);
        const std::byte* arrived = node.window.get() + kLayout.slot_offset(lane, 0, 1);
        EXPECT_EQ(std::memcmp(arrived, sender.window.get() + from, kBytes), 0);
      }
      const LinkCounters sent = sender.network->counters()[peer];
      EXPECT_EQ(std::tuple(sent.put_bytes, sent.puts, sent.signals),
                std::tuple(kLanes * kBytes, kLanes, kLanes * kSignals));
    }
  }

  std::vector<std::unique_ptr<Node>> nodes_;
  std::vector<std::string> endpoint_addresses_;
};

TEST_F(Mlx5Network, DeliversOverRoce) {
  Connect();
  EXPECT_THAT(nodes_[0]->network->description(), HasSubstr("mlx5_model port 1 (RoCE v2"));
  CheckDelivery();
}

TEST_F(Mlx5Network, DeliversOverInfiniBand) {
  setenv("EXPERTD_MLX5_MODEL_INFINIBAND", "1", 1);
  Connect();
  EXPECT_THAT(nodes_[0]->network->description(), HasSubstr("InfiniBand"));
  CheckDelivery();
}

TEST_F(Mlx5Network, DeliversInAPartitionOfAPortThatDemandsTheGrh) {
  setenv("EXPERTD_MLX5_MODEL_INFINIBAND", "1", 1);
  setenv("EXPERTD_MLX5_MODEL_PARTITION", "2", 1);
  setenv("NCCL_IB_PKEY", "2", 1);
  Connect();
  CheckDelivery();
}

TEST_F(Mlx5Network, AnErrorEntryBecomesAStatus) {
  // Request 0 is the greeting.
  setenv("EXPERTD_MLX5_MODEL_FAIL", "3,20", 1);
  Connect();
  for (int i = 0; i < 3; ++i) nodes_[1]->Put(1, 2, kControlBytes, kControlBytes, 16);
  EXPECT_THAT(nodes_[1]->AwaitError(2),
              testing::ContainsRegex("rank 2 through mlx5_model.*: the peer's NIC failed .*0x14"));
}

TEST_F(Mlx5Network, APeerThatIsGoneHoldsUpNothing) {
  Connect();
  nodes_[0].reset();
  Node& sender = *nodes_[1];
  sender.Put(0, 0, kControlBytes, kControlBytes, 16);
  EXPECT_THAT(sender.AwaitError(0), HasSubstr("retry exceeded"));
  for (int i = 0; i < 1000; ++i) sender.Put(i % kLanes, 0, kControlBytes, kControlBytes, 16);
  sender.window.get()[kControlBytes] = std::byte{7};
  sender.Put(0, 2, kControlBytes, kControlBytes, 16);
  EXPECT_FALSE(sender.network->port().Quiet(sender.team, sender.view, 0));
  EXPECT_EQ(nodes_[2]->window.get()[kControlBytes], std::byte{7});
}

TEST_F(Mlx5Network, PutsReachOnlyMailboxes) {
  Connect();
  nodes_[0]->Put(0, 1, kControlBytes - 16, kControlBytes, 16);
  nodes_[2]->Put(0, 1, kLayout.network_end(), kControlBytes, 16);
  EXPECT_THAT(nodes_[0]->AwaitError(1), HasSubstr("refuses access"));
  EXPECT_THAT(nodes_[2]->AwaitError(1), HasSubstr("refuses access"));
}

TEST_F(Mlx5Network, DropsWhatIsForARankWithoutAnAddress) {
  Open();
  endpoint_addresses_[2].clear();
  ASSERT_THAT(Join(), testing::ElementsAre("OK", "OK"));
  for (int i = 0; i < 1000; ++i) nodes_[0]->Put(0, 2, kControlBytes, kControlBytes, 16);
  EXPECT_EQ(nodes_[0]->Flush(), absl::OkStatus());
}

TEST_F(Mlx5Network, RefusesAddressesThatDoNotFit) {
  Open();
  endpoint_addresses_[2].resize(20);
  EXPECT_THAT(Start(0).get().ToString(), testing::ContainsRegex("rank 2 .*: it has no queue"));
  setenv("EXPERTD_MLX5_MODEL_INFINIBAND", "1", 1);
  endpoint_addresses_[2] = Node(2, {}).network->endpoint_address();
  EXPECT_THAT(Start(1).get().ToString(), HasSubstr("the other RoCE"));
}

constexpr WindowLayout kTwoRails{.ranks = 4, .slot_bytes = kMinSlotBytes, .nodes = 2};
/// For a join that is to fail, so that the links which work have had time to answer.
constexpr absl::Duration kShortJoin = absl::Seconds(2);

TEST_F(Mlx5Network, TheGreetingIsAFullPacketBetweenWindowsAndCountsAsNoTraffic) {
  Open(kTwoRails);
  for (const auto& node : nodes_) {
    std::memset(node->window.get() + kTwoRails.network_end() - 4096, 1 + node->view.rank, 4096);
  }
  ASSERT_THAT(Join(), testing::Each("OK"));
  for (const auto& node : nodes_) {
    for (int source = 0; source < kTwoRails.ranks; ++source) {
      const std::span slot(node->window.get() + kTwoRails.slot_offset(0, 0, source), kMinSlotBytes);
      EXPECT_EQ(std::ranges::count(slot, std::byte(1 + source)),
                node->view.is_local(source) ? 0 : 4096);
      const LinkCounters sent = node->network->counters()[source];
      EXPECT_EQ(sent.put_bytes + sent.puts + sent.signals, 0);
    }
    EXPECT_EQ(std::ranges::count(node->view.control(node->view.rank).signals, 0), kSignals);
  }
}

/// The model breaks a connection on which a packet comes before its queue pair is connected.
TEST_F(Mlx5Network, NoWriteGoesToAPeerThatHasNotConnectedYet) {
  Open();
  std::future<absl::Status> early[] = {Start(0), Start(1)};
  EXPECT_EQ(early[0].wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  EXPECT_EQ(Start(2).get(), absl::OkStatus());
  for (auto& join : early) ASSERT_EQ(join.get(), absl::OkStatus());
  CheckDelivery();
}

/// Rank 0 hears the others and finishes its join while they have not heard it.
TEST_F(Mlx5Network, AJoinOutlastsLostDatagrams) {
  Open(kLayout, [](int rank) { setenv("EXPERTD_MLX5_MODEL_LOSE", rank == 0 ? "12" : "0", 1); });
  ASSERT_THAT(Join(), testing::Each("OK"));
  CheckDelivery();
}

TEST_F(Mlx5Network, AJoinNamesARailOnlyFabric) {
  Open(kTwoRails,
       [](int rank) { setenv("EXPERTD_MLX5_MODEL_RAIL", rank % 2 == 0 ? "0" : "1", 1); });
  const std::vector<std::string> errors = Join(kShortJoin);
  EXPECT_THAT(errors, testing::Each(HasSubstr("may be rail-only")));
  EXPECT_THAT(errors[0],
              HasSubstr("DEADLINE_EXCEEDED: rank 0 cannot reach rank 3 through mlx5_model port 1"));
}

TEST_F(Mlx5Network, AJoinBlamesNoRailForAPeerOfItsOwn) {
  Open(kTwoRails, [](int rank) { setenv("EXPERTD_MLX5_MODEL_RAIL", rank == 2 ? "1" : "0", 1); });
  const std::vector<std::string> errors = Join(kShortJoin);
  EXPECT_THAT(errors[0], AllOf(HasSubstr("rank 0 cannot reach rank 2"), Not(HasSubstr("rail"))));
  EXPECT_THAT(errors[2], AllOf(HasSubstr("2 of its 2 peers"), Not(HasSubstr("rail"))));
}

TEST_F(Mlx5Network, APeerThatCannotBeConnectedSuggestsRailsOnlyIfItIsOnAnother) {
  Open(kTwoRails);
  // What is left names the port and the rail, but no queue pair.
  endpoint_addresses_[2].resize(40);
  EXPECT_THAT(Start(0).get().ToString(), AllOf(HasSubstr("reach rank 2"), Not(HasSubstr("rail"))));
  EXPECT_THAT(Start(1).get().ToString(), AllOf(HasSubstr("reach rank 2"), HasSubstr("rail-only")));
}

TEST_F(Mlx5Network, AJoinFailsInTimeWhereOnlySmallPacketsPass) {
  setenv("EXPERTD_MLX5_MODEL_PATH_MTU", "1024", 1);
  Open();
  const absl::Time start = SteadyNow();
  EXPECT_THAT(Join(kShortJoin), testing::Each(HasSubstr("check the route, the MTU")));
  EXPECT_LT(SteadyNow() - start, 5 * kShortJoin);
}

TEST_F(Mlx5Network, AFailedGreetingEndsTheJoinAtOnceWithItsCause) {
  setenv("EXPERTD_MLX5_MODEL_FAIL", "0,4", 1);
  Open();
  const absl::Time start = SteadyNow();
  EXPECT_THAT(Join(), testing::Each(HasSubstr("the NIC may not read this rank's memory")));
  EXPECT_LT(SteadyNow() - start, absl::Seconds(30));
}

TEST_F(Mlx5Network, AJoinDoesNotWaitForAPeerThatTheDaemonCallsGone) {
  Open();
  nodes_[2].reset();
  std::future<absl::Status> joins[] = {Start(0), Start(1)};
  for (const int rank : {0, 1}) StoreRelease(nodes_[rank]->board->gone[0], 1U << 2);
  for (auto& join : joins) EXPECT_EQ(join.get(), absl::OkStatus());
}

TEST_F(Mlx5Network, LanesPeersAndNeighboursTakeTurnsOnABondsPorts) {
  setenv("EXPERTD_MLX5_MODEL_BOND", "2,1", 1);
  Open({.ranks = 6, .slot_bytes = kMinSlotBytes, .nodes = 3});
  EXPECT_THAT(nodes_[0]->network->description(), HasSubstr("a bond of 2 ports"));
  // Both lanes of each peer, and first the two peers of the rank's own rail.
  EXPECT_THAT(AffinitiesOf(0), testing::ElementsAre(1, 2, 2, 1, 1, 2, 2, 1));
  EXPECT_THAT(AffinitiesOf(1), testing::ElementsAre(2, 1, 1, 2, 2, 1, 1, 2));
}

TEST_F(Mlx5Network, DeliversOverABond) {
  setenv("EXPERTD_MLX5_MODEL_BOND", "4,1", 1);
  Connect();
  CheckDelivery();
}

TEST_F(Mlx5Network, SetsNoAffinityWithoutABondThatTakesOne) {
  for (const char* bond : {"0,1", "2,0"}) {
    setenv("EXPERTD_MLX5_MODEL_BOND", bond, 1);
    Open();
    EXPECT_THAT(AffinitiesOf(0), testing::ElementsAre(0, 0, 0, 0)) << bond;
  }
}

TEST(Mlx5Kind, IsNeverChosenByItselfAndSaysThatItIsUntried) {
  const TransportKind kind = expertd::mlx5::Kind();
  const auto backend = Backend::Open(BackendKind::kCpu).value();
  EXPECT_EQ(kind.preference, 0);
  EXPECT_THAT(kind.probe(*backend, {}).value(), HasSubstr("has not run on a NIC"));
  EXPECT_THAT(Node(0, {}).network->description(), HasSubstr("has not run on a NIC"));
  for (const char* depth : {"32", "100", "2048", "many"}) {
    EXPECT_THAT(kind.probe(*backend, {{"mlx5-depth", depth}}).status().ToString(),
                HasSubstr("--mlx5-depth"));
  }
}

}  // namespace
}  // namespace expertd::test::mlx5
