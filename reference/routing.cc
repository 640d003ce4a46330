#include "reference/routing.h"

#include <algorithm>
#include <span>

#include "reference/hash.h"

namespace expertd::reference {
namespace {

int Draw(Routing routing, uint64_t random, int experts) {
  if (routing == Routing::kSame) return 0;
  const double uniform = static_cast<double>(random >> 11) * 0x1p-53;
  return static_cast<int>(experts * (routing == Routing::kSkewed ? uniform * uniform : uniform));
}

void ChooseDistinct(Routing routing, int64_t key, int experts, std::span<int32_t> ids) {
  for (int k = 0; k < std::min<int>(std::ssize(ids), experts); ++k) {
    int expert = Draw(routing, Hash({key, k}), experts);
    while (std::ranges::count(ids.first(k), expert) != 0) expert = (expert + 1) % experts;
    ids[k] = expert;
  }
}

void Fray(int64_t key, std::span<int32_t> ids) {
  const bool nowhere = Hash({key, -1}) % 8 == 0;
  for (int k = 0; k < std::ssize(ids); ++k) {
    const uint64_t random = Hash({key, k, -1});
    if (nowhere || random % 5 == 0) {
      ids[k] = -1;
    } else if (random % 5 == 1 && k > 0) {
      ids[k] = ids[(random >> 32) % k];
    }
  }
}

}  // namespace

std::vector<int32_t> MakeIds(Routing routing, uint64_t seed, int rank, int tokens, int experts,
                             int topk) {
  std::vector<int32_t> ids(static_cast<size_t>(tokens) * topk, -1);
  for (int token = 0; token < tokens; ++token) {
    const auto key = static_cast<int64_t>(Hash({static_cast<int64_t>(seed), rank, token}));
    const auto chosen = std::span(ids).subspan(static_cast<size_t>(token) * topk, topk);
    ChooseDistinct(routing, key, experts, chosen);
    if (routing == Routing::kRagged) Fray(key, chosen);
  }
  return ids;
}

}  // namespace expertd::reference
