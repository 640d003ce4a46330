#include "cli/bench/batches.h"

#include <algorithm>

#include "reference/hash.h"

namespace expertd::cli {
namespace {

uint64_t Seed(const Plan& plan, int tokens, int64_t batch) {
  return reference::Hash({static_cast<int64_t>(plan.options.seed), tokens, batch});
}

void AppendToken(const RoutingLog& log, int64_t token, std::vector<int32_t>& ids) {
  const auto first = log.ids.begin() + token * log.topk;
  ids.insert(ids.end(), first, first + log.topk);
}

}  // namespace

reference::Batch TimedBatch(const Plan& plan, int tokens, int set) {
  const uint64_t seed = Seed(plan, tokens, set);
  if (!plan.log) {
    return reference::MakeBatch(plan.ShapeFor(tokens), std::vector<int>(plan.ranks, tokens),
                                reference::Routing::kUniform, seed);
  }
  const RoutingLog& log = *plan.log;
  const int64_t warm_up = log.WarmUpTokens();
  const int64_t skipped = warm_up < log.tokens() ? warm_up : 0;
  const int64_t usable = log.tokens() - skipped;
  reference::Batch batch = {.shape = plan.ShapeFor(tokens), .seed = seed};
  batch.ids.resize(plan.ranks);
  const int64_t start = usable * set / kInputSets;
  for (int64_t i = 0; i < int64_t{plan.ranks} * tokens; ++i) {
    AppendToken(log, skipped + (start + i) % usable, batch.ids[i / tokens]);
  }
  return batch;
}

reference::Batch LoggedBatch(const Plan& plan, int tokens, int64_t first) {
  reference::Batch batch = {.shape = plan.ShapeFor(tokens),
                            .seed = Seed(plan, tokens, kInputSets + first)};
  batch.ids.resize(plan.ranks);
  const int64_t count = std::min(int64_t{plan.ranks} * tokens, plan.log->tokens() - first);
  for (int64_t i = 0; i < count; ++i) AppendToken(*plan.log, first + i, batch.ids[i / tokens]);
  return batch;
}

}  // namespace expertd::cli
