// Seeded choices of experts.
#pragma once

#include <cstdint>
#include <vector>

namespace expertd::reference {

enum class Routing {
  /// Distinct experts, all equally likely.
  kUniform,
  /// Distinct experts, the low ones far more often.
  kSkewed,
  /// Every token picks experts 0 to topk - 1, as in a server's warm-up.
  kSame,
  /// With ids of -1, experts named twice, and tokens that go nowhere.
  kRagged,
};

/// [tokens][topk] ids; a token's depend on `seed`, `rank` and its index alone. Where `topk` exceeds
/// `experts`, the ids that cannot be distinct are -1.
std::vector<int32_t> MakeIds(Routing routing, uint64_t seed, int rank, int tokens, int experts,
                             int topk);

}  // namespace expertd::reference
