#include "daemon/supervisor/machines/epochs.h"

#include <algorithm>

namespace expertd {
namespace {

constexpr uint64_t kMaxSkipped = 1 << 20;

/// A bystander has as long to call reset as if it still ran.
bool IsSetAside(const GroupState& state, int rank) {
  return state.bystander(rank) && state.rank(rank).absence() == v1::ABSENCE_ACCUSED;
}

bool IsAwaited(const GroupState& state, int rank) {
  if (state.asks(rank)) return false;
  if (!state.masks()) return true;
  // A rank that runs holds the epoch up even if it is absent, since it may be on a larger side.
  if (!state.silent(rank)) return state.stage(rank) <= v1::STAGE_RUNNING || IsSetAside(state, rank);
  // A lost supervisor masks nobody.
  if (state.stage(rank) == v1::STAGE_WAITING) return !state.excluded(rank) && !state.barred(rank);
  return !state.gone(rank);
}

/// The ranks that may come back in the next epoch, if the group goes without them now.
RankSet Wanted(const GroupState& state) {
  RankSet wanted;
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (!state.asks(rank) || state.rank(rank).returning()) continue;
    for (const int other : state.rank(rank).wanted()) wanted[other] = true;
  }
  return wanted.none() ? ~wanted : wanted;
}

/// Whether the epoch would take a rank of another side of a partition, and leave others of that
/// side behind. The sides must first be weighed, since that one may be the larger.
bool SplitsAnotherSide(const GroupState& state, const v1::Epoch& next) {
  const RankSet left_out = AbsentFrom(next);
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (left_out[rank] || !state.absent(rank) || state.is_own(rank)) continue;
    const RankSet& side = state.contact(state.site_of(rank)).side;
    if (side[rank] && (side & left_out).any()) return true;
  }
  return false;
}

}  // namespace

v1::Epoch EpochAlone(const GroupState& state, int rank) {
  v1::Epoch epoch;
  epoch.set_first_sequence(state.table().terms().first_sequence());
  epoch.set_origin(OriginOf(state.table(), epoch.number()));
  for (int other = 0; other < state.ranks(); ++other) {
    if (other != rank) epoch.add_absent(other);
  }
  return epoch;
}

std::vector<int> RanksAwaited(const GroupState& state) {
  std::vector<int> ranks;
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (IsAwaited(state, rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::optional<v1::Epoch> DueEpoch(const GroupState& state) {
  const auto asks = [&](int rank) { return state.asks(rank); };
  if (state.epoch().number() == 0 || std::ranges::none_of(state.own_ranks(), asks))
    return std::nullopt;
  v1::Epoch next;
  // The leader is the site of the best rank. One that must take part is the same for all who look.
  std::pair best(true, state.sites());
  const RankSet wanted = Wanted(state);
  bool patient = false;
  bool straggler = false;
  uint64_t sequence = state.epoch().first_sequence();
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (IsAwaited(state, rank)) return std::nullopt;
    // While this supervisor stood still, the rank may have reset without it and be running.
    if (asks(rank) && state.outdated(state.site_of(rank))) return std::nullopt;
    const v1::RankReport& report = state.rank(rank);
    for (const v1::LaneReport& lane : report.lanes()) {
      sequence = std::max(sequence, ProgressSequence(lane.posted()) % kMaxFirstSequence);
    }
    if (asks(rank) && (wanted[rank] || !report.returning())) {
      patient |= report.patient();
      if (!report.newcomer()) best = std::min(best, {report.returning(), state.site_of(rank)});
    } else {
      straggler |= wanted[rank] && report.stage() != v1::STAGE_VACANT && !state.silent(rank) &&
                   !state.barred(rank);
      next.add_absent(rank);
    }
  }
  if (best.second != state.own_site() || (patient && straggler)) return std::nullopt;
  if (SplitsAnotherSide(state, next)) return std::nullopt;
  constexpr uint64_t kStep = GroupState::kEpochStep;
  // A lost daemon may have begun epochs of which only some have heard. Its successor avoids those.
  const uint64_t skipped = state.table().sites(state.own_site()).generation() % kMaxSkipped;
  next.set_number((state.latest_epoch() / kStep + skipped + 2) * kStep - 1 - state.own_site());
  next.set_first_sequence((sequence + 1) % kMaxFirstSequence);
  next.set_origin(OriginOf(state.table(), next.number()));
  return next;
}

}  // namespace expertd
