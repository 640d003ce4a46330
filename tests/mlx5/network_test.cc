// The host's side of the transport, with the model in place of rdma-core's libraries.
#include "daemon/transport/mlx5/network.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>

#include "base/clock.h"
#include "daemon/transport/mlx5/mlx5.h"
#include "kernels/cpu/team.h"

namespace expertd::test::mlx5 {
namespace {

using expertd::mlx5::Network;
using testing::HasSubstr;

constexpr WindowLayout kLayout{.ranks = 3, .slot_bytes = 256 << 10, .nodes = 3};

/// A rank that is alone on its node.
struct Node {
  Node(int rank, const TransportOptions& options) {
    board->timeout_ns = 60'000'000'000;
    view.rank = view.ranks_before = rank;
    view.ranks_behind = kLayout.ranks - 1 - rank;
    view.SetWindows(window.get());
    std::memset(window.get(), 0, kLayout.bytes());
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
  const Mapping window = backend->Allocate(kLayout.bytes()).value();
  const std::unique_ptr<Board> board = std::make_unique<Board>();
  View view{.window_bytes = kLayout.bytes(), .layout = kLayout, .board = board.get()};
  cpu::Team team{nullptr};
  std::vector<std::pair<int, std::string>> errors;
  Notification failed;
  const std::unique_ptr<expertd::mlx5::Poster> poster = expertd::mlx5::CpuPoster();
  std::unique_ptr<Network> network;
};

class Mlx5Network : public testing::Test {
 protected:
  void TearDown() override {
    unsetenv("EXPERTD_MLX5_MODEL_FAIL");
    unsetenv("EXPERTD_MLX5_MODEL_INFINIBAND");
    unsetenv("EXPERTD_MLX5_MODEL_PARTITION");
    unsetenv("NCCL_IB_PKEY");
  }

  void Open() {
    setenv("EXPERTD_MLX5_MODEL_SEED", "3", 1);
    for (int rank = 0; rank < kLayout.ranks; ++rank) {
      nodes_[rank] = std::make_unique<Node>(rank, TransportOptions{{"mlx5-depth", "64"}});
      endpoint_addresses_[rank] = nodes_[rank]->network->endpoint_address();
    }
  }
  void Connect() {
    Open();
    for (auto& node : nodes_)
      ASSERT_EQ(node->network->Connect(endpoint_addresses_), absl::OkStatus());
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

  std::array<std::unique_ptr<Node>, kLayout.ranks> nodes_;
  std::array<std::string, kLayout.ranks> endpoint_addresses_;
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
  setenv("EXPERTD_MLX5_MODEL_FAIL", "2,20", 1);
  Connect();
  for (int i = 0; i < 3; ++i) nodes_[1]->Put(1, 2, kControlBytes, kControlBytes, 16);
  EXPECT_THAT(nodes_[1]->AwaitError(2),
              testing::ContainsRegex("mlx5_model.* rank 2: the peer's NIC failed .*0x14"));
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
  ASSERT_EQ(nodes_[0]->network->Connect(endpoint_addresses_), absl::OkStatus());
  for (int i = 0; i < 1000; ++i) nodes_[0]->Put(0, 2, kControlBytes, kControlBytes, 16);
  EXPECT_EQ(nodes_[0]->Flush(), absl::OkStatus());
}

TEST_F(Mlx5Network, RefusesAddressesThatDoNotFit) {
  Open();
  endpoint_addresses_[2].resize(20);
  EXPECT_THAT(nodes_[0]->network->Connect(endpoint_addresses_).ToString(),
              HasSubstr("rank 2: it has no queue"));
  setenv("EXPERTD_MLX5_MODEL_INFINIBAND", "1", 1);
  endpoint_addresses_[2] = Node(2, {}).network->endpoint_address();
  EXPECT_THAT(nodes_[1]->network->Connect(endpoint_addresses_).ToString(),
              HasSubstr("the other RoCE"));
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
