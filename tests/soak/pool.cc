#include "tests/soak/pool.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "reference/hash.h"

namespace expertd::test {

absl::StatusOr<const Case*> Pool::Renew() {
  const uint32_t number = next_number_++;
  const uint64_t seed = reference::Hash({static_cast<int64_t>(seed_), number});
  std::unique_ptr<Case>& place = cases_[added_++ % kCases];
  place.reset();
  place = std::make_unique<Case>(checker_, number, seed, number % kLanes);
  if (const absl::Status status = place->Prove(); !status.ok()) {
    return absl::Status(status.code(), absl::StrCat("case ", number, ": ", status.message()));
  }
  ++queued_;
  return place.get();
}

absl::StatusOr<int> Pool::Replay(int count) {
  int operations = 0;
  for (int replay = 0; replay < count; ++replay, ++queued_) {
    const Case& chosen = *cases_[order_.Below(std::min(added_, kCases))];
    EXPERTD_RETURN_IF_ERROR(chosen.Replay());
    operations += static_cast<int>(chosen.calls().size());
  }
  EXPERTD_RETURN_IF_ERROR(Judge());
  return operations;
}

void Pool::Clear() {
  cases_ = {};
  added_ = 0;
}

absl::Status Pool::Judge() {
  absl::Status status;
  for (int lane = 0; lane < kLanes; ++lane) status.Update(checker_.rank().Quiet(lane));
  EXPERTD_RETURN_IF_ERROR(status);
  EXPERTD_ASSIGN_OR_RETURN(const Findings findings, checker_.TakeFindings());
  if (const uint32_t queued = std::exchange(queued_, 0); findings.comparisons != queued) {
    return absl::InternalError(
        absl::StrCat(findings.comparisons, " comparisons ran, and not ", queued));
  }
  if (findings.differences == 0) return absl::OkStatus();
  std::string text = absl::StrCat("replays differ from the proven run in ", findings.differences,
                                  " of their 16-byte words, as ");
  for (const std::unique_ptr<Case>& one : cases_) {
    if (one != nullptr && one->number() == findings.number) text += one->Describe(findings);
  }
  return absl::DataLossError(text);
}

}  // namespace expertd::test
