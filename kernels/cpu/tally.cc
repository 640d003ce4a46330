#include "kernels/cpu/tally.h"

#include <algorithm>
#include <bitset>
#include <vector>

namespace expertd::cpu {
namespace {

void Count(const TallyJob& job) {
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

template <class Id>
void Check(const TallyJob& job) {
  std::vector<int32_t> ranks(job.ranks);
  std::vector<int32_t> experts(job.experts);
  std::vector<uint8_t> in_rank(size_t{1} * job.tokens * job.ranks);
  TallyJob own = job;
  own.rank_counts = ranks.data();
  own.expert_counts = experts.data();
  own.token_in_rank = in_rank.data();
  Count(own);
  const auto differs = [](const auto& counted, const auto* given) {
    return given != nullptr && !std::equal(counted.begin(), counted.end(), given);
  };
  Id* const to = static_cast<Id*>(job.checked_ids);
  std::copy_n(static_cast<const Id*>(job.ids), job.tokens * job.topk, to);
  if (job.tokens != 0 && (differs(ranks, job.rank_counts) || differs(experts, job.expert_counts) ||
                          differs(in_rank, job.token_in_rank))) {
    *to = kMiscountedId;
  }
}

}  // namespace

void Tally(const TallyJob& job) {
  if (job.checked_ids == nullptr) return Count(job);
  job.id_type == IdType::kInt64 ? Check<int64_t>(job) : Check<int32_t>(job);
}

}  // namespace expertd::cpu
