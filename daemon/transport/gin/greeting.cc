#include "daemon/transport/gin/greeting.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "daemon/transport/common/greeting.h"

namespace expertd::gin {
namespace {

/// `silent` has the contexts that have not answered, by peer.
absl::Status ExplainSilence(const View& view, std::span<const int> peers, const Greeter& greeter,
                            const std::map<int, std::vector<int>>& silent) {
  EXPERTD_ASSIGN_OR_RETURN(const NodeTable nodes, greeter.nodes());
  Rails rails(view);
  for (const int peer : peers) rails.Add(peer, peer - nodes.first[nodes.of[peer]]);
  const absl::Status error = greeter.nccl_error();
  const std::string cause = error.ok() ? kNoAnswer : absl::StrCat(kNoAnswer, "; ", error.message());
  // NCCL has no call that names a context's NIC.
  const std::vector<std::string> nics = greeter.nics();
  const std::string which =
      absl::StrCat(nics.empty() ? "" : "probably on ", absl::StrJoin(nics, " or "),
                   nics.empty() ? "" : "; ", "NCCL_DEBUG=INFO names NCCL's NICs");
  std::map<int, std::string> lost;
  for (const auto& [peer, contexts] : silent) {
    const std::string way = absl::StrCat("GIN context", contexts.size() == 1 ? " " : "s ",
                                         absl::StrJoin(contexts, ", "), " (", which, ")");
    lost[peer] = CannotReach(view.rank, peer, way, cause);
  }
  // The supervisor tries again after this kind of error, as the peer may have just died.
  return absl::DeadlineExceededError(rails.Explain(lost));
}

}  // namespace

absl::Status ProveLinks(const View& view, const Board& board, std::span<const int> members,
                        const Greeter& greeter, absl::Time deadline) {
  std::vector<int> peers(members.begin(), members.end());
  std::erase_if(peers, [&](int member) { return view.is_local(member); });
  if (peers.empty()) return absl::OkStatus();
  for (bool post = true;; post = false) {
    // The launch that posts comes too early to see an answer.
    const bool late = !post && SteadyNow() >= deadline;
    EXPERTD_ASSIGN_OR_RETURN(const auto unanswered, greeter.step(post));
    std::map<int, std::vector<int>> silent;
    for (const int peer : peers) {
      if (!unanswered[peer].empty() && !IsGoneByBoard(board, peer)) silent[peer] = unanswered[peer];
    }
    if (silent.empty()) return absl::OkStatus();
    if (late) return ExplainSilence(view, peers, greeter, silent);
    absl::SleepFor(absl::Milliseconds(2));
  }
}

}  // namespace expertd::gin
