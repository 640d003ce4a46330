#include "daemon/supervisor/machines/succession.h"

#include <algorithm>

#include "daemon/supervisor/machines/meeting.h"

namespace expertd {
namespace {

/// Whether a site has been silent for a timeout while no rank runs whose wait would accuse it.
bool IsLostUnnoticed(const GroupState& state, const GroupState::Silence& silence, absl::Time now) {
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (state.active(rank) && !state.silent(rank)) return false;
  }
  const absl::Duration timeout = absl::Milliseconds(state.table().terms().timeout_ms());
  return now - silence.since > std::max(timeout, kLeastSilence);
}

}  // namespace

Succession JudgeClaim(const GroupState& state, int site, const std::string& daemon,
                      absl::Time since, absl::Time now) {
  if (state.ended() || site == state.own_site()) return Succession::kHeld;
  const v1::Site& holder = state.table().sites(site);
  const GroupState::Contact& contact = state.contact(site);
  if (contact.awaited && holder.daemon() == daemon) return Succession::kGranted;
  const auto is_free = [&](int rank) {
    if (state.stage(rank) == v1::STAGE_VACANT) return true;
    return contact.silence && (state.gone(rank) || state.verdict() != nullptr ||
                               IsLostUnnoticed(state, *contact.silence, now));
  };
  if (std::ranges::all_of(state.ranks_of(site), is_free)) return Succession::kFree;
  return contact.heard < since && !contact.silence ? Succession::kUnconfirmed : Succession::kHeld;
}

}  // namespace expertd
