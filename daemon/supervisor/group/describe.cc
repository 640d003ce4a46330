#include "daemon/supervisor/group/describe.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "daemon/supervisor/joining/join_plan.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/explain.h"
#include "proto/convert.h"

namespace expertd {
namespace {

v1::RankState StateOf(const GroupState& state, int rank) {
  const v1::RankReport& report = state.rank(rank);
  if (state.unused(rank)) return v1::RANK_STATE_MISSING;
  if (report.stage() == v1::STAGE_VACANT) return v1::RANK_STATE_LEFT;
  if (report.stage() == v1::STAGE_UNSPECIFIED || state.silent(rank)) return v1::RANK_STATE_REMOTE;
  if (report.engine_lost()) return v1::RANK_STATE_ENGINE_LOST;
  return report.newcomer() || report.met() == 0 ? v1::RANK_STATE_JOINING : v1::RANK_STATE_ACTIVE;
}

v1::RankStatus DescribeRank(const GroupState& state, int rank) {
  const v1::RankReport& report = state.rank(rank);
  v1::RankStatus status;
  status.set_rank(rank);
  status.set_state(StateOf(state, rank));
  status.set_worker_pid(report.pid());
  status.set_timeout_ms(report.timeout_ms());
  status.set_node(state.node_of(rank));
  if (state.masked(rank)) status.set_masked(ExplainAbsence(state, rank));
  status.set_bystander(state.masked(rank) && state.bystander(rank));
  if (state.stopped(rank)) status.set_stopped_ms(report.stopped_ms());
  for (int lane = 0; lane < kLanes; ++lane) {
    v1::LaneStatus& out = *status.add_lanes();
    if (lane >= report.lanes_size()) continue;
    out.set_operation(static_cast<v1::Operation>(ProgressOp(report.lanes(lane).posted())));
    out.set_sequence(ProgressSequence(report.lanes(lane).posted()));
    if (const v1::LaneReport* wait = WaitOf(state, rank, lane); wait && !state.silent(rank)) {
      out.set_waiting_for(wait->waiting_for());
      out.set_waited_ms(wait->waited_ms());
    }
  }
  return status;
}

std::string NameLink(const GroupState& state, int from, int to) {
  if (state.node_of(from) == state.node_of(to)) return "local";
  const v1::Table& table = state.table();
  return absl::StrFormat("%s from %s to %s", table.transport(),
                         table.sites(state.site_of(from)).name(),
                         table.sites(state.site_of(to)).name());
}

/// Explains why the last rank in a chain of waits is holding the chain up.
std::string ExplainDelay(const GroupState& state, int rank, bool waits) {
  if (state.gone(rank) || state.silent(rank)) return ExplainAbsence(state, rank);
  if (state.rank(rank).engine_stopped()) return "its engine is stopped";
  if (waits) return "it waits, by way of others, for itself";
  return "it has not posted its part, and waits for nobody";
}

enum class Guilt { kRank, kLink, kBystander };
/// By rank, with the reason.
using Suspects = std::map<int, std::pair<Guilt, std::string>>;

Guilt GuiltOf(const v1::Finding* finding) {
  return finding != nullptr && FaultOf(*finding).cause == Cause::kLinkDown ? Guilt::kLink
                                                                           : Guilt::kRank;
}

/// The suspects that the state shows by itself, whether or not any rank waits.
Suspects SuspectsByState(const GroupState& state) {
  Suspects suspects;
  if (const v1::Finding* verdict = state.verdict())
    suspects[FaultOf(*verdict).rank] = {GuiltOf(verdict), ExplainFinding(state, *verdict)};
  for (int rank = 0; rank < state.ranks(); ++rank) {
    const v1::RankReport& report = state.rank(rank);
    if (state.stopped(rank) && !state.silent(rank)) {
      suspects.try_emplace(rank, Guilt::kRank,
                           "its worker has been stopped or frozen for " +
                               absl::FormatDuration(absl::Milliseconds(report.stopped_ms())));
    }
    if (!state.gone(rank) || state.unused(rank)) continue;
    const bool resets = state.asks(rank) && !report.returning();
    suspects.try_emplace(
        rank, resets || state.bystander(rank) ? Guilt::kBystander : GuiltOf(state.accusation(rank)),
        ExplainAbsence(state, rank));
  }
  return suspects;
}

v1::Wait DescribeWait(const GroupState& state, int rank, int lane) {
  const v1::LaneReport& found = *WaitOf(state, rank, lane);
  v1::Wait wait;
  wait.set_rank(rank);
  wait.set_lane(lane);
  wait.set_operation(static_cast<v1::Operation>(ProgressOp(found.posted())));
  wait.set_sequence(ProgressSequence(found.posted()));
  wait.set_peer(found.waiting_for());
  wait.set_waited_ms(absl::ToInt64Milliseconds(LatenessOf(state, rank, lane)));
  wait.set_link(NameLink(state, found.waiting_for(), rank));
  return wait;
}

}  // namespace

v1::GroupStatus DescribeGroup(const GroupState& state) {
  const v1::Table& table = state.table();
  const std::vector<int>& starts = state.node_starts();
  const int nodes = state.nodes();
  v1::GroupStatus status;
  status.set_name(state.name());
  status.set_backend(table.terms().backend());
  if (const auto plan = SettleJoin(table.terms(), nodes, table.transport()); plan.ok()) {
    *status.mutable_layout() = ToProto(plan->layout);
  }
  status.set_transport(table.transport());
  status.set_transport_reason(table.transport_reason());
  if (const v1::Finding* verdict = state.verdict())
    status.set_broken(ExplainFinding(state, *verdict));
  *status.mutable_events() = state.events();
  for (int index = 0; index < nodes; ++index) {
    const int site = state.site_of(starts[index]);
    v1::NodeStatus& node = *status.add_nodes();
    node.set_name(table.sites(site).name());
    node.set_address(table.sites(site).address());
    node.set_first_rank(starts[index]);
    node.set_ranks(starts[index + 1] - starts[index]);
    node.set_local(site == state.own_site());
    if (const auto& silence = state.contact(site).silence) node.set_unreachable(silence->why);
  }
  const RankSet slow = state.slow();
  for (int rank = 0; rank < state.ranks(); ++rank) {
    *status.add_ranks() = DescribeRank(state, rank);
    status.mutable_ranks(rank)->set_slow(slow[rank]);
  }
  return status;
}

v1::WhyResponse ExplainWaits(const GroupState& state, absl::Time now) {
  v1::WhyResponse response;
  Suspects suspects = SuspectsByState(state);
  for (int rank = 0; rank < state.ranks(); ++rank) {
    for (int lane = 0; lane < kLanes && !state.silent(rank); ++lane) {
      if (WaitOf(state, rank, lane) == nullptr) continue;
      const v1::Wait& wait = *response.add_waits() = DescribeWait(state, rank, lane);
      const int peer = wait.peer();
      const std::vector<int> chain = ChainOf(state, rank, lane);
      if (!state.silent(peer) && IsUndelivered(state, rank, lane)) {
        suspects[peer] = {
            Guilt::kLink,
            absl::StrFormat("it has sent its part, which has not reached rank %d over %s", rank,
                            wait.link())};
      } else if (const std::optional<int> culprit = HinderedBy(state, rank, lane, now);
                 culprit && chain.size() == 1) {
        suspects.try_emplace(peer, Guilt::kBystander, ExplainHoldUp(state, *culprit));
      } else if (chain.size() == 1 || chain.back() == rank) {
        suspects.try_emplace(chain.back(), Guilt::kRank,
                             ExplainDelay(state, chain.back(), chain.size() > 1));
      }
    }
  }
  // A rank that has called reset counts as a culprit only if nothing else explains the waits.
  const bool explained = std::ranges::any_of(
      suspects, [](const auto& suspect) { return suspect.second.first < Guilt::kBystander; });
  for (const auto& [rank, why] : suspects) {
    v1::Culprit& entry = why.first == Guilt::kBystander && explained ? *response.add_bystanders()
                                                                     : *response.add_culprits();
    entry.set_rank(rank);
    entry.set_link(why.first == Guilt::kLink);
    entry.set_reason(why.second);
  }
  return response;
}

}  // namespace expertd
