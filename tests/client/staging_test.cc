// The copies around a command, with the test in the engine's place.
#include "client/staging.h"

#include <numeric>
#include <vector>

#include "kernels/abi/geometry.h"
#include "kernels/cpu/stage.h"
#include "tests/support/status.h"

namespace expertd::client {
namespace {

using Words = std::vector<int32_t>;

constexpr int32_t kOld = -77;

/// The parameter is the number of blocks that share each plan.
class ClientStaging : public testing::TestWithParam<int> {
 protected:
  /// A buffer of the caller's that the engine cannot see.
  Words& Give(Buffer buffer, size_t words) {
    buffers_[buffer].assign(words, kOld);
    command_.buffers[buffer] = reinterpret_cast<uintptr_t>(buffers_[buffer].data());
    unseen_.set(buffer);
    return buffers_[buffer];
  }

  void Plan() {
    area_.assign(StagedBytes(view_, unseen_, command_) / 4 + 1, kOld);
    placed_ = command_;
    staging_ = PlanStaging(view_, unseen_, reinterpret_cast<std::byte*>(area_.data()), placed_);
  }

  static void Run(const StagePlan& plan) {
    for (int block = 0; block < GetParam(); ++block) cpu::Stage(plan, block, GetParam());
  }

  int32_t* Placed(Buffer buffer) const { return placed_.buffer<int32_t>(buffer); }
  Words Placed(Buffer buffer, size_t words) const {
    return {Placed(buffer), Placed(buffer) + words};
  }

  const View view_{.layout = {.ranks = 2, .slot_bytes = kMinSlotBytes}};
  Command command_{.op = Op::kDispatch};
  BufferSet unseen_;
  std::array<Words, kBuffers> buffers_;
  Words area_;
  Command placed_{};
  Staging staging_{};
};

INSTANTIATE_TEST_SUITE_P(Blocks, ClientStaging, testing::Values(1, 3, 64));

TEST_P(ClientStaging, StridedInputsBecomeDense) {
  command_.shape = {.format = Format::kFp8, .hidden = 8, .experts = 2, .topk = 1, .scale_words = 2};
  command_.tokens = 3;
  command_.x_stride = 16;
  command_.x_scales_word_stride = 5;
  Words& x = Give(kX, 10);
  std::iota(x.begin(), x.end(), 0);
  Words& scales = Give(kXScales, 6);
  std::iota(scales.begin(), scales.end(), 1);
  Plan();
  Run(staging_.before);
  EXPECT_EQ(Placed(kX, 7), (Words{0, 1, 4, 5, 8, 9, kOld}));
  EXPECT_EQ(Placed(kXScales, 7), (Words{1, 6, 1, 6, 1, 6, kOld}));
  EXPECT_EQ(placed_.x_stride, 0);
  EXPECT_EQ(placed_.x_scales_word_stride, 0);
}

/// More experts than one scan takes, and counts that no dispatch can yield.
TEST_P(ClientStaging, OnlyCountedRowsComeBack) {
  constexpr int kExperts = 300;
  constexpr int kRows = 4;
  constexpr int kWords = 4;
  command_.shape = {Layout::kExpert, Format::kBf16, 2 * kWords, 2 * kExperts, 1, kRows / 2};
  const Words& out = Give(kOut, size_t{kExperts} * kRows * kWords);
  Plan();
  Run(staging_.before);
  std::iota(Placed(kOut), Placed(kOut) + out.size(), 0);
  const Words counts = {0, 3, INT32_MAX, 0, -5, 1, 4};
  Words wanted(out.size(), kOld);
  for (int expert = 0; expert < kExperts; ++expert) {
    const int count = Placed(kExpertCounts)[expert] = counts[expert % counts.size()];
    const int first = expert * kRows * kWords;
    const int end = first + std::clamp(count, 0, kRows) * kWords;
    std::iota(wanted.begin() + first, wanted.begin() + end, first);
  }
  Run(staging_.after);
  EXPECT_EQ(out, wanted);
}

TEST_P(ClientStaging, CommandThatNeverRanDeliversNothing) {
  command_.shape = {.hidden = 8, .experts = 2, .topk = 1};
  command_.capacity = 5;
  const Words& out = Give(kOut, 20);
  const Words& counts = Give(kSourceCounts, 2);
  const Words& handle = Give(kHandle, HandleLayout::For(command_.shape, 2, 0, 5).bytes / 4);
  Plan();
  std::ranges::fill(area_, 2);
  Run(staging_.before);
  Run(staging_.after);
  EXPECT_EQ(out, Words(20, kOld));
  EXPECT_EQ(counts, Words(2, 0));
  EXPECT_EQ(handle[0], 0);
}

TEST_P(ClientStaging, CombineTakesOnlyTheRowsThatAHandleMayName) {
  constexpr int kRows = 8;
  constexpr int kWords = 1300;
  command_.op = Op::kCombine;
  command_.shape = {Layout::kExpert, Format::kBf16, 2 * kWords, 4, 2, 2};
  Words& x = Give(kX, size_t{kRows} * kWords);
  std::iota(x.begin(), x.end(), 0);
  const HandleLayout layout = HandleLayout::For(command_.shape, 2, 0, 0);
  Words& handle = Give(kHandle, layout.bytes / 4);
  const Words named = {5, -1, kRows, INT32_MIN, 0, 5, 7, INT32_MAX};
  for (size_t i = 0; i < named.size(); ++i) handle[layout.received / 4 + 2 * i + 1] = named[i];

  for (const auto& [entries, rows] :
       {std::pair{-1, Words{}}, {1, {5}}, {3, {0, 5}}, {INT32_MAX, {0, 5, 7}}}) {
    handle[HandleLayout::kStarts / 4 + 2] = entries;
    Plan();
    Run(staging_.before);
    Words wanted(x.size(), kOld);
    for (const ptrdiff_t row : rows) std::copy_n(&x[row * kWords], kWords, &wanted[row * kWords]);
    EXPECT_EQ(Placed(kX, x.size()), wanted) << entries << " entries";
  }
}

}  // namespace
}  // namespace expertd::client
