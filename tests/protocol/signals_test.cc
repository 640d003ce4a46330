// A combine beside the writer of its rows, which a thread plays. `x` holds NaN until it writes.

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "kernels/host/commands.h"
#include "kernels/low_latency/signalled_send.h"
#include "kernels/protocol/signal_gate.h"
#include "reference/product.h"
#include "tests/protocol/dice.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

using reference::Batch;
using reference::Routing;
using reference::Tile;
using testing::HasSubstr;

constexpr int kValue = 2;

Batch BatchOf(const std::vector<int>& tokens, int hidden = 136, int experts = 8, int topk = 4) {
  return reference::MakeBatch(
      {EXPERTD_LAYOUT_EXPERT, EXPERTD_FORMAT_BF16, hidden, experts, topk, std::ranges::max(tokens)},
      tokens, Routing::kUniform, 1);
}

/// One rank's trip. Its dispatch has run, and the rows of its combine have yet to be written.
class SignalledTrip : public Trip {
 public:
  SignalledTrip(LocalRank& rank, const Batch& batch, int rows, const TripOptions& options = {})
      : Trip(rank, batch, options),
        tiles(ShuffledTiles(batch, rank.rank(), rows, kValue)),
        rank_(rank),
        words_(SignalCount(batch, rank.rank(), rows)),
        signals_{words_.data(), CeilDiv(batch.ranks() * batch.shape.max_tokens, rows), rows,
                 kValue},
        whole_(combine.buffer(kX), combine.buffer(kX) + BytesOfBuffer(rank.view(), combine, kX)) {
    std::fill_n(combine.buffer(kX), whole_.size(), std::byte{0xff});
    rank.Run(dispatch);
  }

  std::vector<Tile> tiles;

  void Write(const Tile& tile) {
    std::copy_n(&whole_[tile.offset], tile.bytes, combine.buffer(kX) + tile.offset);
    std::atomic_ref(words_[tile.signal]).store(tile.raised, std::memory_order_release);
  }

  /// It pauses a few times, so that the combine catches up with it.
  std::jthread StartWriter() {
    return std::jthread([this] {
      for (size_t i = 0; i < tiles.size(); ++i) {
        if (i % (tiles.size() / 6 + 1) == 0) absl::SleepFor(absl::Milliseconds(3));
        Write(tiles[i]);
      }
    });
  }

  /// As the client does it: by the signalled send half if there is one, and else behind the gate.
  void Send(const GridShape& grid) {
    const View& view = rank_.view();
    const Command half = InPhase(combine, Phase::kSend);
    const Geometry geometry = GeometryToRun(view, half, grid.blocks);
    if (!geometry.low_latency || view.layout.relayed()) return SendBehindGate(grid);
    std::vector<low_latency::RowList> lists(grid.blocks);
    LaunchGrid(grid, view, rank_.traffic(), [&](GridTeam& team) {
      const low_latency::Call call{view, half, geometry};
      low_latency::Prepare(team, call, team.low_latency_memory());
      low_latency::ExecuteSignalled(team, call, signals_, team.low_latency_memory(),
                                    lists[team.block()]);
    });
  }

  void SendBehindGate(const GridShape& grid) {
    const View& view = rank_.view();
    const auto state = std::make_unique<GateState>();
    LaunchGrid({1, grid.warps, grid.lanes}, view, rank_.traffic(), [&](GridTeam& team) {
      RunGate(team, view, combine, Geometry::For(view, combine), signals_, *state);
    });
    RunPlainly(Phase::kSend);
  }

  void RunPlainly(Phase phase) { rank_.Run(InPhase(combine, phase)); }

  void ReceiveAndCheck() {
    RunPlainly(Phase::kReceive);
    EXPECT_EQ(rank_.TakeError(), "");
    EXPECT_EQ(CheckCombine(), absl::OkStatus()) << "on rank " << rank_.rank();
  }

  bool IsPoisoned() const {
    return std::ranges::all_of(
        std::span(combine.buffer<reference::Bf16>(kOut), combine.tokens * combine.shape.hidden),
        reference::IsBf16Nan);
  }

 private:
  LocalRank& rank_;
  std::vector<int32_t> words_;
  const RowSignals signals_;
  const std::vector<std::byte> whole_;
};

void RunBesideWriters(LocalGroup& group, const Batch& batch, int rows, const GridShape& grid) {
  group.OnEachRank([&](LocalRank& rank) {
    SignalledTrip trip(rank, batch, rows, {.extras = batch.seed % 2 == 0});
    const std::jthread writer = trip.StartWriter();
    trip.Send(grid);
    trip.ReceiveAndCheck();
  });
}

TEST(Signals, NoRowIsReadBeforeItsSignalAndTheBitsAreThoseOfAnyCombine) {
  Dice dice(3);
  for (const LocalOptions& options :
       {LocalOptions{}, LocalOptions{.policy = Policy::kMask},
        LocalOptions{.high_throughput_only = true}, LocalOptions{.nodes = {2, 1}}}) {
    LocalOptions roomy = options;
    roomy.slot_bytes = 2 << 20;
    LocalGroup group(roomy);
    for (int trip = 0; trip < (options.high_throughput_only || !options.nodes.empty() ? 3 : 8);
         ++trip) {
      expertd_shape shape = dice.Shape(dice.MaxTokens());
      shape.layout = EXPERTD_LAYOUT_EXPERT;
      Batch batch = dice.Batch(shape, 3);
      batch.sum = static_cast<expertd_sum>(dice.Between(0, 2));
      batch.node_starts = group.node_starts();
      const int rows = dice.Flip() ? dice.Between(1, 20) : 3 * shape.max_tokens;
      RunBesideWriters(group, batch, rows, {dice.Between(1, 3), 2, 2});
    }
  }
}

TEST(Signals, LongRowsGoBehindAFlagAndManyRowsInSeveralLists) {
  LocalGroup group({.ranks = 2, .grid = {2, 1, 1}, .slot_bytes = 4 << 20});
  RunBesideWriters(group, BatchOf({50, 3}, 7168), 16, {2, 2, 1});
  const Batch many = BatchOf({700, 500}, 8, 16, 8);
  ASSERT_GT(MakePlan(many, 0).deliveries.size(), 2 * low_latency::RowList::kEnough);
  RunBesideWriters(group, many, 64, {1, 3, 1});
}

TEST(Signals, RowsLeaveWhileOthersAreAwaitedAndNoPeerIsWaitedFor) {
  LocalGroup group({.ranks = 2});
  const Batch batch = BatchOf({20, 20});
  std::optional<SignalledTrip> trips[2];
  group.OnEachRank([&](LocalRank& rank) { trips[rank.rank()].emplace(rank, batch, 40); });
  SignalledTrip& early = *trips[0];
  const std::atomic<int64_t>& written = group[0].traffic().written;
  {
    int64_t expected = written;
    const std::jthread sender([&] { early.Send({2, 2, 1}); });
    for (const Tile& tile : early.tiles) {
      early.Write(tile);
      for (const reference::Delivery& row : early.plan().deliveries) {
        if (tile.raised == kValue && row.expert == tile.signal && row.source == 1)
          expected += int64_t{2} * batch.shape.hidden;
      }
      EXPECT_TRUE(Eventually([&] { return written == expected; })) << "signal " << tile.signal;
    }
  }
  // Its peer comes only now, and has no signals.
  for (const Tile& tile : trips[1]->tiles) trips[1]->Write(tile);
  trips[1]->RunPlainly(Phase::kBoth);
  EXPECT_EQ(trips[1]->CheckCombine(), absl::OkStatus());
  early.ReceiveAndCheck();
}

/// By the signalled send half, and behind the gate with either protocol.
class SignalFaults : public testing::TestWithParam<std::pair<bool, bool>> {
 protected:
  static LocalOptions Options(Policy policy = Policy::kFail) {
    return {.ranks = 2, .policy = policy, .high_throughput_only = GetParam().second};
  }
  static void Send(SignalledTrip& trip) {
    GetParam().first ? trip.SendBehindGate({1, 2, 2}) : trip.Send({2, 2, 2});
  }
  /// Leaves the last signal one short, and returns what an error says of that.
  static std::string WriteAllButOne(SignalledTrip& trip) {
    for (const Tile& tile : std::span(trip.tiles).first(trip.tiles.size() - 1)) trip.Write(tile);
    return absl::StrCat("signal ", trip.tiles.back().signal,
                        " of its rows has never come, and stands at 1");
  }

  const Batch batch_ = BatchOf({20, 20});
};

TEST_P(SignalFaults, ASignalThatNeverComesFailsEveryRankThatNeedsItsRows) {
  LocalGroup group(Options());
  group.OnEachRank([&](LocalRank& rank) {
    SignalledTrip trip(rank, batch_, 40);
    std::string words = "for its own rows";
    if (rank.rank() == 0) {
      words += "; " + WriteAllButOne(trip);
      StoreRelaxed(rank.board().timeout_ns, 300'000'000);
    } else {
      for (const Tile& tile : trip.tiles) trip.Write(tile);
    }
    Send(trip);
    trip.RunPlainly(Phase::kReceive);
    EXPECT_THAT(rank.TakeError(), AllOf(HasSubstr("timed out: rank 0 waited"), HasSubstr(words)));
    EXPECT_TRUE(trip.IsPoisoned());
  });
}

TEST_P(SignalFaults, ARankThatIsMaskedMeanwhileCountsNotAtAll) {
  LocalGroup group(Options(Policy::kMask));
  std::optional<SignalledTrip> trips[2];
  Batch without = batch_;
  without.missing_parts = {0};
  group.OnEachRank([&](LocalRank& rank) { trips[rank.rank()].emplace(rank, without, 40); });
  const std::string words = WriteAllButOne(*trips[0]);
  const std::jthread watchdog([&] {
    absl::SleepFor(absl::Milliseconds(100));
    StoreRelease(group[0].board().abort, static_cast<uint64_t>(Abort::kMasked));
    StoreRelease(group[1].board().gone[0], 1);
  });
  group.OnEachRank([&](LocalRank& rank) {
    SignalledTrip& trip = *trips[rank.rank()];
    const std::jthread writer = rank.rank() == 1 ? trip.StartWriter() : std::jthread();
    Send(trip);
    if (rank.rank() == 1) return trip.ReceiveAndCheck();
    EXPECT_THAT(rank.TakeError(), AllOf(HasSubstr("rank 0 is masked"), HasSubstr(words)));
  });
}

TEST_P(SignalFaults, ABadHandleFailsAtOnceThoughNoSignalComes) {
  LocalGroup group(Options());
  group.OnEachRank([&](LocalRank& rank) {
    SignalledTrip trip(rank, batch_, 40);
    const std::jthread writer = rank.rank() == 1 ? trip.StartWriter() : std::jthread();
    if (rank.rank() == 0) trip.combine.buffer<HandleHeader>(kHandle)->magic = 0;
    Send(trip);
    trip.RunPlainly(Phase::kReceive);
    EXPECT_THAT(rank.TakeError(), HasSubstr("the handle of rank 0 is not one"));
  });
  RunBesideWriters(group, batch_, 7, {2, 2, 2});
}

INSTANTIATE_TEST_SUITE_P(, SignalFaults,
                         testing::Values(std::pair(false, false), std::pair(true, false),
                                         std::pair(true, true)));

}  // namespace
}  // namespace expertd::test
