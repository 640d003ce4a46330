#include "tests/operations/call.h"

#include <gtest/gtest.h>

#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace expertd::test {

Call::Call(Rank& rank, reference::Batch batch, const Options& options)
    : rank_(rank),
      batch_(std::move(batch)),
      plan_(reference::MakePlan(batch_, rank.id())),
      options_(options),
      block_(rank, options.lane, options.tight) {}

std::string Call::Describe() const {
  const expertd_shape& shape = batch_.shape;
  std::vector<int> tokens(batch_.ranks());
  for (int rank = 0; rank < batch_.ranks(); ++rank) tokens[rank] = batch_.tokens(rank);
  const char* packed = by_token() ? "token" : "expanded";
  return absl::StrFormat(
      "%s layout, format %d, hidden %d, %d experts, top-%d, max_tokens %d, tokens %s, "
      "alignment %d, sum %d, seed %d\n  memory %d, lane %d, %d SMs, %s, scale layout %d, padding "
      "%d",
      by_expert() ? "expert" : packed, shape.format, shape.hidden, shape.experts, shape.topk,
      shape.max_tokens, absl::StrJoin(tokens, "/"), batch_.alignment, batch_.sum, batch_.seed,
      static_cast<int>(options_.memory), options_.lane, options_.sms,
      options_.split ? "split" : "fused", options_.scale_layout, options_.padding);
}

expertd_launch Call::Launch() const {
  return {.stream = rank_.stream(options_.lane), .lane = options_.lane, .sms = options_.sms};
}

void Call::Prepare() {
  prepared_.Update(block_.Place(options_.memory));
  prepared_.Update(Load(batch_));
}

absl::Status Call::Load(reference::Batch batch) {
  EXPERTD_RETURN_IF_ERROR(prepared_);
  batch_ = std::move(batch);
  batch_.node_starts = rank_.summing_nodes();
  plan_ = reference::MakePlan(batch_, rank_.id());
  block_.Reset();
  EXPERTD_RETURN_IF_ERROR(Stage());
  return block_.Upload();
}

absl::Status Call::Issue(expertd_phase phase) {
  EXPERTD_RETURN_IF_ERROR(prepared_);
  EXPERTD_RETURN_IF_ERROR(Submit(phase));
  if (!options_.clobber || phase == EXPERTD_PHASE_RECEIVE) return absl::OkStatus();
  return block_.Clobber(x());
}

expertd_phase Call::first_half() const {
  return (batch_.seed + rank_.id()) % 3 == 0 ? EXPERTD_PHASE_SEND : EXPERTD_PHASE_START;
}

absl::Status Call::Issue() {
  if (!options_.split) return Issue(EXPERTD_PHASE_BOTH);
  EXPERTD_RETURN_IF_ERROR(Issue(first_half()));
  return Issue(EXPERTD_PHASE_RECEIVE);
}

absl::Status Call::Complete() {
  // Without the refusal's text, so that a test which expects a failure cannot take one for it.
  if (const absl::Status issued = Issue(); !issued.ok()) {
    ADD_FAILURE() << issued;
    return absl::UnknownError("the operation was not accepted");
  }
  return rank_.Quiet(options_.lane);
}

absl::Status Call::Verify() {
  EXPERTD_RETURN_IF_ERROR(prepared_);
  EXPERTD_RETURN_IF_ERROR(block_.Download());
  return Check();
}

absl::Status Call::VerifyFailed() {
  EXPERTD_RETURN_IF_ERROR(prepared_);
  EXPERTD_RETURN_IF_ERROR(block_.Download());
  return CheckFailed();
}

absl::Status Call::Run() {
  EXPERTD_RETURN_IF_ERROR(Complete());
  return Verify();
}

}  // namespace expertd::test
