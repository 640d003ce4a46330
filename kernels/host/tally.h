#pragma once

#include "kernels/abi/geometry.h"

namespace expertd {

/// What expertd_tally() asks for, checked. The public header describes the fields.
struct TallyJob {
  int32_t tokens;
  int32_t topk;
  int32_t ranks;
  int32_t experts;
  IdType id_type;
  const void* ids;
  int32_t* rank_counts;
  int32_t* expert_counts;
  uint8_t* token_in_rank;
  void* checked_ids;
};

constexpr int32_t kMiscountedId = -(1 << 28);

}  // namespace expertd
