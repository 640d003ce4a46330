#include "daemon/supervisor/machines/reports.h"

#include <algorithm>

#include "daemon/supervisor/machines/partition.h"

namespace expertd {
namespace {

bool IsWellFormed(const GroupState& state, const v1::Report& report) {
  const auto is_rank = [&](int64_t rank) { return InRange(rank, state.ranks()); };
  const auto is_site = [&](int site) { return InRange(site, state.sites()); };
  const auto is_theirs = [&](const v1::RankReport& rank) {
    return is_rank(rank.rank()) && state.site_of(rank.rank()) == report.site() &&
           rank.lanes_size() <= kLanes && std::ranges::all_of(rank.wanted(), is_rank) &&
           std::ranges::all_of(rank.lanes(), is_rank, &v1::LaneReport::waiting_for);
  };
  const auto is_finding = [&](const v1::Finding& finding) {
    return is_rank(FaultOf(finding).rank) && is_rank(FaultOf(finding).subject);
  };
  return !report.sites().empty() && report.sites(0).index() == report.site() &&
         report.site() != state.own_site() &&
         std::ranges::all_of(report.sites(), is_site, &v1::Site::index) &&
         std::ranges::all_of(report.ranks(), is_theirs) &&
         std::ranges::all_of(report.epoch().absent(), is_rank) &&
         std::ranges::all_of(report.orders().barred(), is_rank) &&
         std::ranges::all_of(report.slow(), is_rank) &&
         std::ranges::all_of(report.findings(), is_finding) &&
         std::ranges::all_of(report.complaints(), is_finding);
}

void WriteOffSenders(GroupState& state, const v1::Report& report) {
  for (const int rank : state.ranks_of(report.site())) {
    if (!InSide(report, rank) || state.absent(rank)) continue;
    v1::Finding finding = MakeFinding(Revocation::For(Cause::kMasked, rank, state.own_ranks()[0]),
                                      "it was on the smaller side of a partition");
    finding.set_unheard(true);
    state.Add(finding);
    state.WriteOff(rank);
  }
}

/// A daemon whose ranks are all absent is believed only about those. One with no rank in this side
/// may have been on another, so it is not believed about daemons that have not answered it.
void TakeFindings(GroupState& state, const v1::Report& report) {
  if (report.findings().empty() && report.complaints().empty()) return;
  bool present = !state.masks();
  bool takes_part = !state.masks();
  for (const int rank : state.ranks_of(report.site())) {
    takes_part |= !state.absent(rank) && InSide(report, rank);
    present |= takes_part || !state.excluded(rank);
  }
  for (const v1::Finding& finding : report.findings()) {
    const bool believed = finding.unheard() ? takes_part : present;
    if (believed || state.site_of(FaultOf(finding).rank) == report.site()) state.Add(finding);
  }
  if (!present) return;
  state.SetComplaints(report.site(), {report.complaints().begin(), report.complaints().end()});
}

}  // namespace

v1::Report MakeReport(GroupState& state, int callee) {
  v1::Report report;
  report.set_group(state.name());
  report.set_id(state.table().id());
  report.set_site(state.own_site());
  *report.add_sites() = state.table().sites(state.own_site());
  for (const v1::Site& site : state.table().sites()) {
    const bool told = site.index() == callee || site.generation() != 0;
    if (told && site.index() != state.own_site()) *report.add_sites() = site;
  }
  report.set_version(state.NextVersion());
  *report.mutable_epoch() = state.epoch();
  report.set_latest_epoch(state.latest_epoch());
  if (state.orders().stamp() != 0) *report.mutable_orders() = state.orders();
  if (state.masks()) report.set_side(PackSide(state.side(), state.ranks()));
  for (const int rank : state.own_ranks()) *report.add_ranks() = state.rank(rank);
  for (const auto& [rank, finding] : state.findings()) *report.add_findings() = finding;
  const GroupState::Contact& own = state.contact(state.own_site());
  report.mutable_complaints()->Add(own.complaints.begin(), own.complaints.end());
  report.mutable_slow()->Add(own.slow.begin(), own.slow.end());
  return report;
}

v1::Report MakeNotice(GroupState& state) {
  v1::Report report = MakeReport(state, state.own_site());
  for (const v1::Site& site : state.table().sites()) {
    if (site.generation() == 0 && site.index() != state.own_site()) *report.add_sites() = site;
  }
  return report;
}

v1::Report MakeCheckpoint(GroupState& state) {
  v1::Report report = MakeReport(state, state.own_site());
  // The daemon of a rank that is gone may never speak again.
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (state.stage(rank) >= v1::STAGE_OUT && !state.is_own(rank))
      *report.add_ranks() = state.rank(rank);
  }
  return report;
}

void Merge(GroupState& state, const v1::Report& report, absl::Time now) {
  if (state.superseded() || !IsWellFormed(state, report)) return;
  for (const v1::Site& site : report.sites()) {
    if (site.generation() > state.table().sites(site.index()).generation())
      state.Replace(site.index(), site, now);
  }
  const v1::Site& sender = report.sites(0);
  if (state.superseded() || sender.generation() != state.table().sites(report.site()).generation())
    return;
  if (report.version() <= state.contact(report.site()).version) return;
  state.SetAddress(report.site(), sender.address());
  state.NoteTime(now);
  state.Hear(report.site(), report.version(), SideOf(report, state.ranks()), now);
  state.SetSlow(report.site(), {report.slow().begin(), report.slow().end()});
  state.TakeOrders(report.orders());

  const Reaction reaction = WeighSides(state, report);
  state.NoteEpoch(report.latest_epoch());
  if (reaction == Reaction::kWriteOff) WriteOffSenders(state, report);
  if (reaction == Reaction::kYield ||
      (reaction == Reaction::kMerge && report.epoch().number() > state.epoch().number())) {
    reaction == Reaction::kYield ? state.Yield(report.epoch()) : state.Enter(report.epoch());
    // The side would otherwise seem smaller than it is until each of its daemons had been heard.
    for (int rank = 0; rank < state.ranks(); ++rank) {
      if (InSide(report, rank)) state.SetSilence(state.site_of(rank), std::nullopt);
    }
  }

  const bool behind = report.epoch().number() < state.epoch().number();
  const bool same_epoch = report.epoch().number() == state.epoch().number();
  for (const v1::RankReport& rank : report.ranks()) {
    // An endpoint address that was made for another epoch must not pass for one of this.
    if (HasAddress(rank.stage()) && !same_epoch && !state.left_out(rank.rank())) continue;
    if (!behind || state.absent(rank.rank())) state.Learn(rank);
  }
  const bool follows = reaction == Reaction::kMerge || reaction == Reaction::kYield;
  if (follows && !behind) TakeFindings(state, report);
}

}  // namespace expertd
