#include "cli/bench/worker.h"

#include "cli/bench/empty.h"
#include "cli/bench/input_set.h"
#include "cli/bench/member.h"
#include "cli/bench/transfers.h"

namespace expertd::cli {
namespace {

absl::StatusOr<std::unique_ptr<Member>> Join(const Plan& plan, const Team& team, int rank) {
  uint64_t heap_bytes = 0;
  if (!plan.options.empty && plan.buffers == Buffers::kWindow) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t set_bytes, InputSet::Bytes(plan));
    heap_bytes = kInputSets * set_bytes;
  }
  return Member::Join(plan, team, rank, heap_bytes);
}

}  // namespace

void RunWorker(const Plan& plan, const Team& team, int rank) {
  const auto member = Join(plan, team, rank);
  absl::Status status = member.status();
  if (status.ok()) status = plan.options.empty ? BenchEmpty(**member) : BenchTransfers(**member);
  // Nobody leaves while a peer may still be in an operation.
  if (status.ok()) status = (*member)->Sum(0).status();
  // The cause goes on record before this rank leaves, since that makes its peers fail too.
  if (!status.ok()) team.Fail(status);
}

}  // namespace expertd::cli
