#include "tests/operations/random.h"

#include <algorithm>
#include <vector>

namespace expertd::test {
namespace {

bool Masks(Rank& rank) { return rank.group().info().policy == EXPERTD_POLICY_MASK; }

bool FitsSlot(Rank& rank, expertd_shape shape, int tokens) {
  shape.max_tokens = tokens;
  return Group::SlotBytes(shape, rank.ranks()).value() <= rank.group().info().slot_bytes;
}

expertd_shape RandomShape(Dice& dice) {
  expertd_shape shape = {static_cast<expertd_layout>(dice.Below(EXPERTD_LAYOUT_EXPANDED + 1)),
                         static_cast<expertd_format>(dice.Below(EXPERTD_FORMAT_CAST_NVFP4 + 1))};
  shape.hidden = shape.format == EXPERTD_FORMAT_CAST_NVFP4 ? 16 * dice.Size(9) : 8 * dice.Size(10);
  shape.experts = dice.Size(8);
  shape.topk = dice.Size(5);
  if (shape.format == EXPERTD_FORMAT_BYTES) shape.scale_words = dice.Size(6) - 1;
  return shape;
}

expertd_scale_layout RandomScaleLayout(Dice& dice, expertd_format format) {
  const auto layout = static_cast<expertd_scale_layout>(dice.Below(EXPERTD_SCALES_TILED + 1));
  const bool refused = layout == EXPERTD_SCALES_UE8M0 && format != EXPERTD_FORMAT_CAST_FP8_POW2;
  return refused ? EXPERTD_SCALES_BY_ROW : layout;
}

}  // namespace

reference::Batch RandomBatch(Dice& shared, Rank& rank, int values) {
  expertd_shape shape{};
  int most = 0;
  do {
    shape = RandomShape(shared);
    const int each = shape.hidden * std::max(shape.topk, shape.experts / 8) * rank.ranks();
    most = std::clamp(values / each, 1, 3 * shared.Size(8));
    shape.max_tokens = most + shared.Below(3);
  } while (Masks(rank) && !FitsSlot(rank, shape, shape.max_tokens));
  if (shape.layout != EXPERTD_LAYOUT_EXPERT && !Masks(rank) && shared.Below(4) == 0) {
    shape.max_tokens = 0;
  }

  std::vector<int> tokens(rank.ranks());
  for (int& count : tokens) count = shared.Flip() ? most : shared.Below(most + 1);
  const auto routing = static_cast<reference::Routing>(shared.Below(4));
  reference::Batch batch = reference::MakeBatch(shape, tokens, routing, shared.Bits());
  batch.special_values = shared.Below(8) == 0;
  if (batch.expanded() && shared.Flip()) batch.alignment = shared.Size(5);
  // The last order sends all of a token's rows in one round.
  const int sums = FitsSlot(rank, shape, 1) ? 3 : 2;
  if (shared.Flip()) batch.sum = static_cast<expertd_sum>(shared.Below(sums));
  return batch;
}

Options RandomOptions(Dice& shared, Dice& own, Rank& rank, const reference::Batch& batch,
                      int lane) {
  const expertd_shape& shape = batch.shape;
  const bool may_split = shape.max_tokens != 0 && FitsSlot(rank, shape, shape.max_tokens);
  return {.memory = kMemories[own.Below(2)],
          .lane = lane,
          .sms = own.Below(4),
          .split = own.Below(3) == 0 && may_split,
          .clobber = own.Flip(),
          .tight = own.Flip(),
          .id_type = own.Flip() ? EXPERTD_IDS_INT32 : EXPERTD_IDS_INT64,
          .scale_layout = RandomScaleLayout(own, shape.format),
          .x_padding = 16 * own.Below(3),
          .x_scales = static_cast<ScaleOrder>(own.Below(3)),
          .bare = shared.Below(8) == 0,
          .spare_rows = own.Below(3),
          .padding = static_cast<expertd_padding>(own.Below(3)),
          .weighted = own.Flip(),
          .bias0 = own.Flip(),
          .bias1 = own.Flip(),
          .x_weights = shared.Flip()};
}

}  // namespace expertd::test
