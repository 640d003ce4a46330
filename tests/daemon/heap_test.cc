#include "daemon/supervisor/engines/heap.h"

#include <limits>
#include <random>

#include "tests/support/status.h"

namespace expertd::test {
namespace {

TEST(HeapTest, RoundsSizesUpAndGivesEmptyBuffersAPlace) {
  Heap heap(1024);
  EXPECT_EQ(heap.Allocate(0).value(), 0);
  EXPECT_EQ(heap.Allocate(257).value(), 256);
  EXPECT_EQ(heap.Allocate(256).value(), 768);
  EXPECT_EQ(heap.used_bytes(), 1024);
  EXPECT_TRUE(Fails(heap.Allocate(0), absl::StatusCode::kResourceExhausted));
}

TEST(HeapTest, SaysWhyABufferDoesNotFit) {
  Heap heap(1024);
  for (int i = 0; i < 4; ++i) ASSERT_OK(heap.Allocate(256));
  ASSERT_OK(heap.Free(0));
  ASSERT_OK(heap.Free(512));
  EXPECT_TRUE(Fails(heap.Allocate(300), {"300 bytes", "has 1024", "512 are free", "at most 256"}));
  EXPECT_TRUE(Fails(heap.Allocate(std::numeric_limits<uint64_t>::max()), {"heap_bytes"}));
  EXPECT_TRUE(Fails(Heap(0).Allocate(1), {"has 0"}));
}

TEST(HeapTest, TakesTheSmallestGapThatFits) {
  Heap heap(4096);
  for (const int bytes : {1024, 256, 512, 256}) ASSERT_OK(heap.Allocate(bytes));
  ASSERT_OK(heap.Free(0));
  ASSERT_OK(heap.Free(1280));
  EXPECT_EQ(heap.Allocate(512).value(), 1280);
}

TEST(HeapTest, FreesOnlyTheStartOfALiveBuffer) {
  Heap heap(1024);
  ASSERT_OK(heap.Allocate(512));
  EXPECT_TRUE(Fails(heap.Free(256), {"offset 256"}));
  EXPECT_OK(heap.Free(0));
  EXPECT_TRUE(Fails(heap.Free(0), absl::StatusCode::kNotFound));
}

TEST(HeapTest, RandomBuffersNeverOverlapAndLeaveOneGap) {
  constexpr uint64_t kBytes = uint64_t{64} << 30;
  Heap heap(kBytes);
  std::mt19937_64 random(1);
  std::map<uint64_t, uint64_t> ends;
  for (int step = 0; step < 20000; ++step) {
    const auto victim = ends.lower_bound(random() % kBytes);
    if (random() % 2 == 0 && victim != ends.end()) {
      ASSERT_OK(heap.Free(victim->first));
      ends.erase(victim);
      continue;
    }
    const uint64_t bytes = 1 + random() % (uint64_t{1} << (random() % 34));
    const absl::StatusOr<uint64_t> offset = heap.Allocate(bytes);
    if (!offset.ok()) continue;
    ASSERT_EQ(*offset % 256, 0);
    const auto next = ends.lower_bound(*offset);
    ASSERT_LE(*offset + bytes, next == ends.end() ? kBytes : next->first);
    ASSERT_GE(*offset, next == ends.begin() ? 0 : std::prev(next)->second);
    ends[*offset] = *offset + bytes;
  }
  for (const auto& [offset, end] : ends) ASSERT_OK(heap.Free(offset));
  EXPECT_EQ(heap.used_bytes(), 0);
  EXPECT_OK(heap.Allocate(kBytes));
}

}  // namespace
}  // namespace expertd::test
