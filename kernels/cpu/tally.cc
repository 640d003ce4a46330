#include "kernels/cpu/tally.h"

#include <algorithm>
#include <bitset>

namespace expertd::cpu {

void Tally(const TallyJob& job) {
  const ExpertMap map = ExpertMap::For(job.experts, job.ranks);
  if (job.rank_counts != nullptr) std::fill_n(job.rank_counts, job.ranks, 0);
  if (job.expert_counts != nullptr) std::fill_n(job.expert_counts, job.experts, 0);
  for (int64_t token = 0; token < job.tokens; ++token) {
    std::bitset<kMaxRanks> named;
    for (int64_t i = token * job.topk; i < (token + 1) * job.topk; ++i) {
      const int64_t id = job.id_type == IdType::kInt64 ? static_cast<const int64_t*>(job.ids)[i]
                                                       : static_cast<const int32_t*>(job.ids)[i];
      if (!InRange(id, job.experts)) continue;
      named.set(map.rank_of(static_cast<int>(id)));
      if (job.expert_counts != nullptr) ++job.expert_counts[id];
    }
    for (int rank = 0; rank < job.ranks; ++rank) {
      const uint8_t goes = named[rank] ? 1 : 0;
      if (job.rank_counts != nullptr) job.rank_counts[rank] += goes;
      if (job.token_in_rank != nullptr) job.token_in_rank[token * job.ranks + rank] = goes;
    }
  }
}

}  // namespace expertd::cpu
