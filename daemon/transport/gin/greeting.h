// The host's side of GinGreeting.
#pragma once

#include <functional>
#include <vector>

#include "daemon/transport/common/transport.h"

namespace expertd::gin {

/// What ProveLinks() needs of the GPU and of NCCL.
struct Greeter {
  /// Runs GinGreeting::Step() on all links. Gives, by rank, the contexts that have not answered.
  std::function<absl::StatusOr<std::vector<std::vector<int>>>(bool post)> step;
  /// These are called only to explain a failure.
  std::function<absl::StatusOr<NodeTable>()> nodes;
  std::function<absl::Status()> nccl_error;
  /// The names of the NICs that NCCL is likely to use, if any are known.
  std::function<std::vector<std::string>()> nics;
};

/// Greets the `members` of other nodes, and waits for all that are not gone. The members must all
/// have started GIN, which holds once this rank has: ncclDevCommCreate ends with a barrier.
absl::Status ProveLinks(const View& view, const Board& board, std::span<const int> members,
                        const Greeter& greeter, absl::Time deadline);

}  // namespace expertd::gin
