#include "tests/soak/census.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace expertd::test {
namespace {

std::string Listed(std::span<const std::atomic<int64_t>> counts) {
  std::string text;
  for (const auto& count : counts) absl::StrAppend(&text, text.empty() ? "" : "/", count.load());
  return text;
}

}  // namespace

void Census::Add(const Case& proven, uint64_t slot_bytes) {
  ++cases_;
  for (const auto& call : proven.calls()) {
    ++proven_;
    if (call->options().split) ++split_;
  }
  for (const reference::Batch& batch : proven.batches()) {
    int tokens = 0;
    for (int rank = 0; rank < batch.ranks(); ++rank) tokens = std::max(tokens, batch.tokens(rank));
    ++batches_;
    ++layouts_[batch.shape.layout];
    ++formats_[batch.shape.format];
    ++sizes_[(tokens > 16 ? 1 : 0) + (tokens > 256 ? 1 : 0)];
    if (uint64_t{2} * tokens * batch.shape.hidden > slot_bytes) ++above_slot_;
  }
}

std::string Census::Describe() const {
  return absl::StrFormat(
      "%d cases of %d operations checked against the reference, %d of them split on rank 0\n"
      "%d replayed operations compared with those\n"
      "%d batches: %s by layout, %s by format, %s of up to 16/256/more tokens, %d above a slot\n",
      cases_.load(), proven_.load(), split_.load(), replayed_.load(), batches_.load(),
      Listed(layouts_), Listed(formats_), Listed(sizes_), above_slot_.load());
}

}  // namespace expertd::test
