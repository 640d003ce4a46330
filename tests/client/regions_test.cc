#include "client/regions.h"

#include "tests/support/status.h"

namespace expertd::client {
namespace {

using test::Fails;

constexpr uint64_t kHeapBytes = 4096;
constexpr uint64_t kOwn = 0x10000;
constexpr uint64_t kIdsBytes = sizeof(int32_t) * 8 * 2;

void* Pointer(uint64_t address) { return reinterpret_cast<void*>(address); }

/// No memory stands behind these addresses: translation never reads a buffer.
class ClientRegions : public testing::Test {
 protected:
  absl::StatusOr<uint64_t> Translate(uint64_t address) const {
    return regions_.Resolve(address, kIdsBytes);
  }

  const WindowLayout layout_{.ranks = 2, .slot_bytes = kMinSlotBytes, .heap_bytes = kHeapBytes};
  const View view_{.windows = static_cast<std::byte*>(Pointer(uint64_t{1} << 40)),
                   .window_bytes = layout_.bytes(),
                   .layout = layout_,
                   .rank = 1};
  const uint64_t heap_ = reinterpret_cast<uintptr_t>(view_.heap());
  RegionMap regions_{view_};
};

TEST_F(ClientRegions, BufferMustLieWhollyInTheHeap) {
  const uint64_t last = kHeapBytes - kIdsBytes;
  EXPECT_EQ(Translate(heap_).value(), MakeReference(kHeapRegion, 0));
  EXPECT_EQ(Translate(heap_ + last).value(), MakeReference(kHeapRegion, last));
  EXPECT_TRUE(Fails(Translate(heap_ + last + 4), {"64 bytes", "heap", "60 bytes"}));
  EXPECT_EQ(Translate(heap_ - 4).value(), 0U);
}

TEST_F(ClientRegions, PeersHeapIsNotSeen) {
  EXPECT_EQ(Translate(heap_ - layout_.bytes()).value(), 0U);
}

TEST_F(ClientRegions, BufferMayNotSpanNeighbours) {
  regions_.Add(Pointer(kOwn), 256, 2);
  regions_.Add(Pointer(kOwn + 256), 256, 7);
  EXPECT_EQ(Translate(kOwn + 192).value(), MakeReference(2, 192));
  EXPECT_EQ(Translate(kOwn + 256).value(), MakeReference(7, 0));
  EXPECT_TRUE(Fails(Translate(kOwn + 196), {"registered"}));
  EXPECT_EQ(Translate(kOwn + 512).value(), 0U);
}

TEST_F(ClientRegions, OverlapsAreRefused) {
  regions_.Add(Pointer(kOwn), 256, 2);
  EXPECT_OK(regions_.CheckNew(Pointer(kOwn - 16), 16));
  EXPECT_OK(regions_.CheckNew(Pointer(kOwn + 256), 16));
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(kOwn - 16), 17), {"overlaps"}));
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(kOwn + 255), 16), {"overlaps"}));
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(kOwn - 16), 1024), {"overlaps"}));
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(heap_), 16), {"needs no registering"}));
}

TEST_F(ClientRegions, EmptyAndWrappingBuffersAreRefused) {
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(kOwn), 0), {"`bytes`"}));
  EXPECT_TRUE(Fails(regions_.CheckNew(Pointer(kOwn), ~uint64_t{0}), {"`bytes`"}));
}

TEST_F(ClientRegions, RemovalTakesTheExactStart) {
  regions_.Add(Pointer(kOwn), 256, 2);
  EXPECT_TRUE(Fails(regions_.Remove(Pointer(kOwn + 16)), absl::StatusCode::kNotFound));
  EXPECT_EQ(regions_.Remove(Pointer(kOwn)).value(), 2U);
  EXPECT_TRUE(Fails(regions_.Remove(Pointer(kOwn)), absl::StatusCode::kNotFound));
  EXPECT_EQ(Translate(kOwn).value(), 0U);
}

}  // namespace
}  // namespace expertd::client
