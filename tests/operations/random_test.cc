// Seeded random shapes, routings and options, on groups of several sizes.
#include <algorithm>
#include <random>

#include "tests/operations/suite.h"
#include "tests/reference/hash.h"

namespace expertd::test {
namespace {

/// The standard's distributions differ between libraries, and its engines do not.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int Below(int count) { return static_cast<int>(engine_() % count); }
  bool Flip() { return Below(2) == 0; }
  /// From 1 to 2^bits, with each order of magnitude as likely as any other.
  int Size(int bits) { return 1 + Below(2 << Below(bits)); }

 private:
  std::mt19937_64 engine_;
};

Batch RandomBatch(Dice& dice, int ranks, uint64_t seed) {
  expertd_shape shape = {kLayouts[dice.Below(2)], kFormats[dice.Below(4)], 8 * dice.Size(9),
                         dice.Size(8), dice.Size(5)};
  // The rows that all ranks receive stay within a few megabytes.
  const int affordable =
      (4 << 20) / (shape.hidden * std::max(shape.topk, shape.experts / 8) * ranks);
  const int most = std::clamp(affordable, 1, 3 * dice.Size(8));
  std::vector<int> tokens(ranks);
  for (int& count : tokens) count = dice.Flip() ? most : dice.Below(most + 1);
  shape.max_tokens = most + dice.Below(3);
  Batch batch = BatchOf(shape, tokens, static_cast<Routing>(dice.Below(4)), seed);
  batch.special_values = dice.Below(8) == 0;
  return batch;
}

Options RandomOptions(Dice& dice, Rank& rank, const expertd_shape& shape) {
  const bool fits = Group::SlotBytes(shape, rank.ranks()).value() <= rank.group().info().slot_bytes;
  const int scale_layouts = shape.format == EXPERTD_FORMAT_CAST_FP8_POW2 ? 3 : 2;
  return {.memory = kMemories[dice.Below(2)],
          .sms = dice.Below(4),
          .split = dice.Below(3) == 0 && fits,
          .clobber = dice.Flip(),
          .tight = dice.Flip(),
          .id_type = dice.Flip() ? EXPERTD_IDS_INT32 : EXPERTD_IDS_INT64,
          .scale_layout = static_cast<expertd_scale_layout>(dice.Below(scale_layouts)),
          .x_padding = 16 * dice.Below(3),
          .x_scales = static_cast<ScaleOrder>(dice.Below(3)),
          .spare_rows = dice.Below(3),
          .weighted = dice.Flip(),
          .bias0 = dice.Flip(),
          .bias1 = dice.Flip()};
}

/// All ranks draw the same batch, and each its own options. --gtest_random_seed gives other ones.
void RandomTrips(Rank& rank, int trips) {
  for (int trip = 0; trip < trips && !rank.worker().overdue(); ++trip) {
    const auto seed = static_cast<uint32_t>(
        reference::Hash({GTEST_FLAG_GET(random_seed), rank.ranks(), trips, trip}));
    Dice shared(seed);
    Dice own(reference::Hash({seed, rank.id()}));
    const Batch batch = RandomBatch(shared, rank.ranks(), seed);
    Options options = RandomOptions(own, rank, batch.shape);
    options.lane = shared.Below(kLanes);
    options.bare = shared.Below(8) == 0;
    options.x_weights = shared.Flip();
    EXPECT_TRUE(RoundTrip(rank, batch, options)) << "trip " << trip;
  }
}

void RunRandomTrips(Mode mode, GroupOptions group, int trips) {
  group.slot_bytes = 256 << 10;
  RunGroups(mode, {group}, [trips](Rank& rank) { RandomTrips(rank, trips); });
}

TEST_P(Operations, RandomOnOneRank) { RunRandomTrips(GetParam(), {.ranks = 1, .sms = 4}, 40); }

TEST_P(Operations, RandomOnSixRanks) { RunRandomTrips(GetParam(), {.ranks = 6}, 24); }

TEST_P(Long, RandomOnThreeRanks) { RunRandomTrips(GetParam(), {.ranks = 3, .sms = 3}, 300); }

TEST_P(ManyRanks, RandomOn24Ranks) {
  RunRandomTrips(GetParam(), {.ranks = 24, .sms = 1, .timeout = absl::Minutes(1)}, 12);
}

// On the CPU alone: an MPS server takes no more than 48 clients.
TEST(MostRanks, cpu_inline_doorbell) {
  const GroupOptions group = {
      .ranks = kMaxNodeRanks, .sms = 1, .slot_bytes = kMinSlotBytes, .timeout = absl::Minutes(2)};
  RunGroups({EXPERTD_BACKEND_CPU, EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL}, {group},
            [](Rank& rank) {
              for (const expertd_layout layout : kLayouts) {
                const expertd_shape shape = {layout, EXPERTD_FORMAT_CAST_FP8, 136, 200, kMaxTopk};
                EXPECT_TRUE(RoundTrip(rank, BatchOf(shape, UpTo(rank, 20), Routing::kRagged)));
              }
            });
}

}  // namespace
}  // namespace expertd::test
