#include "tests/operations/graph.h"

namespace expertd::test {

absl::StatusOr<Calls> Record(Rank& rank, int lane, const Calls& calls) {
  if (rank.mode().cuda() && rank.mode().doorbell()) return Capture(rank.stream(lane), calls);
  return calls;
}

}  // namespace expertd::test
