#include "daemon/supervisor/machines/partition.h"

#include <algorithm>

namespace expertd {
namespace {

RankSet RanksOf(const GroupState& state, int site) {
  RankSet ranks;
  for (const int rank : state.ranks_of(site)) ranks[rank] = true;
  return ranks;
}

bool Prevails(const RankSet& side, const RankSet& other) {
  if (side.count() != other.count()) return side.count() > other.count();
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (side[rank] != other[rank]) return side[rank];
  }
  return false;
}

/// Who has gone on without whom, with no word from the other's daemon.
struct Rift {
  bool by_them = false;
  bool by_us = false;
};

Rift FindRift(const GroupState& state, const RankSet& side, const v1::Report& report) {
  const uint64_t epoch = state.epoch().number();
  if (report.epoch().number() > epoch) {
    const RankSet taken = ~AbsentFrom(report.epoch());
    // A site whose own ranks are all out still belongs to the side that it has given way to.
    return {.by_them = (taken & RanksOf(state, state.own_site())).none() ||
                       (side.any() && (taken & side).none())};
  }
  // A sender that has yet to hear of this epoch is merely behind.
  if (report.epoch().number() < epoch) return {.by_us = report.latest_epoch() >= epoch};
  const auto names_ours = [&](const v1::Finding& finding) {
    return finding.unheard() && side[FaultOf(finding).rank];
  };
  const bool by_them = std::ranges::any_of(report.findings(), names_ours);
  const auto is_named = [&](int rank) {
    const v1::Finding* accusation = state.accusation(rank);
    if (accusation == nullptr || !InSide(report, rank)) return false;
    // A rank that was masked for another reason may have been written off before it heard of that.
    return accusation->unheard() || (by_them && state.absent(rank));
  };
  return {by_them, std::ranges::any_of(state.ranks_of(report.site()), is_named)};
}

}  // namespace

std::string PackSide(const RankSet& side, int ranks) {
  std::string bytes(CeilDiv(ranks, 8), '\0');
  for (int rank = 0; rank < ranks; ++rank) {
    if (side[rank]) bytes[rank / 8] = static_cast<char>(bytes[rank / 8] | 1 << rank % 8);
  }
  return bytes;
}

bool InSide(const v1::Report& report, int rank) {
  const std::string& side = report.side();
  return rank / 8 < std::ssize(side) && (static_cast<uint8_t>(side[rank / 8]) >> rank % 8 & 1) != 0;
}

RankSet SideOf(const v1::Report& report, int ranks) {
  RankSet side;
  for (int rank = 0; rank < ranks; ++rank) side[rank] = InSide(report, rank);
  return side;
}

Reaction WeighSides(const GroupState& state, const v1::Report& report) {
  const Rift rift = state.masks() ? FindRift(state, state.side(), report) : Rift();
  if (!rift.by_them && !rift.by_us) return Reaction::kMerge;

  const RankSet own = RanksOf(state, state.own_site());
  const RankSet senders = RanksOf(state, report.site());
  RankSet ours = state.side();
  RankSet theirs = SideOf(report, state.ranks());
  // Each daemon knows best which of its own ranks go on.
  ours &= ~senders | theirs;
  theirs &= ~own | ours;
  // A side that has not noticed the rift still counts the other's ranks as its own.
  const RankSet both = ours & theirs;
  if (rift.by_them) ours &= ~both | (rift.by_us ? own : RankSet());
  if (rift.by_us) theirs &= ~both | (rift.by_them ? senders : RankSet());

  // A sender that goes on with some of this site's ranks has lost a third site, which may be dead.
  const bool we_speak = (ours & own).any() && (rift.by_us || (theirs & own).none());
  const bool they_speak = (theirs & senders).any();
  if (ours.none() && !rift.by_us) return Reaction::kMerge;
  if (Prevails(theirs, ours)) {
    // Third sites that both sides count as their own will say which they are on.
    const bool open = rift.by_us && rift.by_them && !Prevails(theirs, ours | (both & ~senders));
    if (!they_speak || open) return Reaction::kIgnore;
    return rift.by_us ? Reaction::kYield : Reaction::kMerge;
  }
  // Nodes may have been lost while this supervisor stood still, so it cannot count on those yet.
  RankSet vouched = state.side();
  for (int site = 0; site < state.sites(); ++site) {
    if (state.outdated(site)) vouched &= ~RanksOf(state, site);
  }
  if (!Prevails(ours & vouched, theirs)) return Reaction::kIgnore;
  const bool apart =
      FindRift(state, vouched, report).by_them || report.epoch().number() != state.epoch().number();
  return apart && we_speak && they_speak ? Reaction::kWriteOff : Reaction::kIgnore;
}

}  // namespace expertd
