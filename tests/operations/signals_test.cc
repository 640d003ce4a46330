// A combine beside the writer of its rows, in every way that a command can take. A thread plays the
// writer, with copies on the other lane's stream. `x` holds NaN until it writes.
#include <thread>

#include "absl/time/clock.h"
#include "reference/product.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr int kValue = 2;

/// Gives a combine an `x` and signals of its own.
class Writer {
 public:
  Writer(Combine& combine, int rows)
      : tiles(ShuffledTiles(combine.batch(), combine.rank().id(), rows, kValue)),
        rank_(combine.rank()),
        lane_(1 - combine.options().lane),
        whole_(reference::OutputRows(combine.batch(), rank_.id(), 0) * 2 *
               combine.batch().shape.hidden) {
    const Batch& batch = combine.batch();
    EXPECT_OK(rank_.Copy(whole_.data(), combine.args().x, whole_.size(), lane_));
    const auto filled = [&](uint64_t bytes, uint8_t value) {
      Mapping memory = rank_.Take(combine.options().memory, bytes).value();
      EXPECT_OK(rank_.Copy(memory.get(), std::vector(bytes, value).data(), bytes, lane_));
      return memory;
    };
    x_ = filled(whole_.size(), kUnread);
    words_ = filled(SignalCount(batch, rank_.id(), rows) * sizeof(int32_t), 0);
    expertd_combine_args& args = combine.args();
    args.x = x_.get();
    args.signals = At<int32_t>(words_.get(), 0);
    args.signal_rows = rows;
    args.signal_value = kValue;
  }

  std::vector<reference::Tile> tiles;

  void* x() const { return x_.get(); }

  std::jthread Start() {
    return std::jthread([this] {
      absl::SleepFor(absl::Milliseconds(20));
      for (const reference::Tile& tile : tiles) Write(tile);
    });
  }

 private:
  void Write(const reference::Tile& tile) {
    EXPECT_OK(rank_.Copy(x_.get() + tile.offset, &whole_[tile.offset], tile.bytes, lane_));
    int32_t* const word = At<int32_t>(words_.get(), 0) + tile.signal;
    if (!rank_.mode().cuda()) return std::atomic_ref(*word).store(tile.raised);
    EXPECT_OK(rank_.Copy(word, &tile.raised, sizeof *word, lane_));
  }

  Rank& rank_;
  const int lane_;
  /// On the host, since a copy within a GPU may need a kernel to be loaded beside the combine.
  std::vector<std::byte> whole_;
  Mapping x_;
  Mapping words_;
};

/// Ranks differ in the rows of a signal, in their SMs, and in whether they split or have signals.
void RowsComeLate(Rank& rank) {
  for (int seed = 0; seed < 4; ++seed) {
    const int own = seed + rank.id();
    Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT, seed),
                      {.lane = seed / 2, .split = own % 2 == 0, .bias0 = seed == 1});
    EXPECT_OK(dispatch.Run());
    Combine combine(dispatch);
    if (own % 5 == 4) {
      EXPECT_OK(combine.Run());
      continue;
    }
    Writer writer(combine, own % 3 == 0 ? 0 : 16);
    combine.args().signal_sms = own % 4;
    const std::jthread writing = writer.Start();
    EXPECT_OK(combine.Run());
  }
}

void SumsOverwriteTheRows(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT));
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  Writer writer(combine, 0);
  void* const out = std::exchange(combine.args().out, writer.x());
  const std::jthread writing = writer.Start();
  EXPECT_OK(combine.Complete());
  combine.args().out = out;
  EXPECT_OK(rank.Copy(out, writer.x(), 2UL * combine.args().tokens * combine.args().shape.hidden));
  EXPECT_OK(combine.Verify());
}

/// Its rows do not fit a slot unless they are summed first.
void ABatchBeyondTheSlot(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT, 1, 150));
  EXPECT_OK(dispatch.Run());
  Combine combine(dispatch);
  Writer writer(combine, 64);
  const std::jthread writing = writer.Start();
  EXPECT_OK(combine.Run());
}

void BadSignalsAreRefused(Rank& rank) {
  Dispatch dispatch(rank, SmallBatch(rank, EXPERTD_LAYOUT_EXPERT), {.split = true});
  Combine combine(dispatch);
  const Writer writer(combine, 0);
  const auto with = [&](auto change) {
    expertd_combine_args args = combine.args();
    change(args);
    return rank.group().Combine(args);
  };
  using Args = expertd_combine_args;
  EXPECT_TRUE(Fails(with([](Args& a) { a.signals = nullptr; }), {"`signals` is NULL"}));
  EXPECT_TRUE(Fails(with([](Args& a) { a.signal_value = 0; }), {"`signal_value` is 0"}));
  EXPECT_TRUE(Fails(with([](Args& a) { a.signal_rows = -1; }), {"`signal_rows` is -1"}));
  EXPECT_TRUE(
      Fails(with([&](Args& a) { a.signal_sms = rank.device().max_sms(); }), {"signal_sms"}));
  EXPECT_TRUE(Fails(with([](Args& a) { a.shape.layout = EXPERTD_LAYOUT_TOKEN; }), {"layout"}));
  EXPECT_TRUE(Fails(with([](Args& a) { a.out = const_cast<void*>(a.handle); }), {"overlaps"}));
  EXPECT_OK(dispatch.Issue(EXPERTD_PHASE_START));
  EXPECT_TRUE(Fails(with([](Args&) {}), {"waits for the receive half"}));
  EXPECT_OK(dispatch.Issue(EXPERTD_PHASE_RECEIVE));
  EXPECT_OK(dispatch.Verify());
}

TEST_P(Operations, Signals) {
  RunCases({.slot_bytes = 128 << 10}, {CASE(RowsComeLate), CASE(SumsOverwriteTheRows),
                                       CASE(ABatchBeyondTheSlot), CASE(BadSignalsAreRefused)});
}

}  // namespace
}  // namespace expertd::test
