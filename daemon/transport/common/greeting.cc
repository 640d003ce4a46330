#include "daemon/transport/common/greeting.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

constexpr char kRailOnlyHint[] =
    ". The ranks of its own rail can be reached, so the fabric may be rail-only; expertd needs a "
    "path from each rank's NICs to those of every rank of other nodes";

}  // namespace

std::string CannotReach(int rank, int peer, std::string_view nics, std::string_view cause) {
  const std::string what = peer == rank ? "send" : absl::StrCat("reach rank ", peer);
  return absl::StrCat("rank ", rank, " cannot ", what, " through ", std::string(nics), ": ",
                      std::string(cause));
}

bool IsGoneByBoard(const Board& board, int peer) {
  return (LoadAcquire(board.gone[peer / 64]) >> peer % 64 & 1) != 0;
}

size_t Rails::OnOwnRail() const {
  return std::ranges::count_if(on_own_, [](const auto& peer) { return peer.second; });
}

std::vector<int> Rails::InOrder() const {
  std::vector<int> peers;
  peers.reserve(on_own_.size());
  for (const bool wanted : {true, false}) {
    for (const auto& [peer, on_own] : on_own_) {
      if (on_own == wanted) peers.push_back(peer);
    }
  }
  return peers;
}

std::string_view Rails::HintFor(int peer) const {
  return !on_own_.at(peer) && OnOwnRail() != 0 ? kRailOnlyHint : "";
}

std::string Rails::Explain(const std::map<int, std::string>& ungreeted) const {
  std::string text = ungreeted.begin()->second;
  if (ungreeted.size() > 1) {
    absl::StrAppend(&text, ". It cannot reach ", ungreeted.size(), " of its ", on_own_.size(),
                    " peers");
  }
  // Suspect a rail-only fabric if only off-rail peers are lost, and at least half of them. Not all
  // need be, since ranks that share NICs reach one another's rails.
  const size_t others = on_own_.size() - OnOwnRail();
  const size_t others_lost = std::ranges::count_if(
      on_own_, [&](const auto& peer) { return !peer.second && ungreeted.contains(peer.first); });
  const bool rail_only =
      others < on_own_.size() && others_lost == ungreeted.size() && 2 * others_lost >= others;
  return rail_only ? text + kRailOnlyHint : text;
}

}  // namespace expertd
