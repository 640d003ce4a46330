#include "daemon/supervisor/group/claims.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/joining/pending_group.h"
#include "daemon/supervisor/machines/names.h"

namespace expertd {
namespace {

absl::Status Misplaced(const GroupState& state, int rank) {
  if (!state.unused(rank)) {
    return absl::FailedPreconditionError(
        absl::StrCat("a replacement for rank ", rank,
                     " must join on its node, or on one with no part in the group"));
  }
  const v1::Site& site = state.table().sites(state.site_of(rank));
  return absl::FailedPreconditionError(
      absl::StrCat(RankOfGroup(rank, state.name()), " must join on ",
                   site.unclaimed() ? "a node with no part in the group" : "node " + site.name(),
                   ", where `node_ranks` has placed it"));
}

}  // namespace

absl::Status CheckTerms(const GroupState& state, const JoinPlan& plan, const v1::Enrolment& claim) {
  const v1::Table& table = state.table();
  if (table.has_uid()) EXPERTD_RETURN_IF_ERROR(CheckUser(table.uid(), claim));
  const int nodes = state.nodes();
  v1::JoinRequest asked = plan.asked;
  // These fields matter only while the group forms, so a later claim may differ in them.
  asked.set_rendezvous(table.terms().rendezvous());
  asked.set_transport(table.terms().transport());
  asked.set_initial_ranks(table.terms().initial_ranks());
  asked.set_node_ranks(table.terms().node_ranks());
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan ours,
                           SettleJoin(table.terms(), nodes, table.transport()));
  if (asked.ranks() != state.ranks()) return CheckAgreement(ours, plan);
  if (plan.layout.policy != ours.layout.policy) return CheckAgreement(ours, plan);
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan theirs, SettleJoin(asked, nodes, table.transport()));
  return CheckAgreement(ours, theirs);
}

absl::Status CheckSuccessor(const GroupState& state, const JoinPlan& plan,
                            const v1::Enrolment& claim) {
  EXPERTD_RETURN_IF_ERROR(CheckTerms(state, plan, claim));
  const int site = state.site_of(plan.rank());
  const auto& sites = state.table().sites();
  const auto own = std::ranges::find(sites, claim.site().daemon(), &v1::Site::daemon);
  const bool elsewhere = own == sites.end() ? site == state.own_site() : own->index() != site;
  return elsewhere && state.unused(plan.rank()) ? Misplaced(state, plan.rank()) : absl::OkStatus();
}

absl::Status Refusal(const GroupState& state, const LocalRanks& local_ranks, int rank,
                     const std::string& claimant, const absl::Status& obstacle) {
  std::vector<int> remaining;
  bool dissolving = state.ended();
  for (int other = 0; other < state.ranks(); ++other) {
    const v1::RankReport& report = state.rank(other);
    const Member* member = local_ranks.MemberOf(other);
    const bool vacant = report.stage() == v1::STAGE_VACANT;
    if (state.unused(other)) continue;
    dissolving |= vacant || report.newcomer() || report.engine_lost() || report.closing() ||
                  state.silent(other) || (member != nullptr && member->Departing());
    if (!vacant || (member != nullptr && !member->CannotWriteWindows())) remaining.push_back(other);
  }
  if (dissolving) {
    return absl::UnavailableError(
        absl::StrCat(ListRanks(remaining, [&](int other) { return state.Name(other); }),
                     " of the earlier group of that name did not leave",
                     obstacle.ok() ? "" : ", and ", obstacle.message()));
  }
  EXPERTD_RETURN_IF_ERROR(obstacle);
  const std::string holder = state.Describe(rank);
  return absl::AlreadyExistsError(
      absl::StrFormat("%s is taken by %s, so %s cannot have it", RankOfGroup(rank, state.name()),
                      holder.empty() ? "another worker" : holder, claimant));
}

absl::Status CheckReplacement(const GroupState& state, const LocalRanks& local_ranks,
                              const JoinPlan& plan, const v1::Enrolment& claim) {
  const int rank = plan.rank();
  absl::Status obstacle = CheckTerms(state, plan, claim);
  if (obstacle.ok() && !state.ended() && state.stage(rank) == v1::STAGE_VACANT) {
    const Member* earlier = local_ranks.MemberOf(rank);
    if (!state.is_own(rank)) {
      obstacle = Misplaced(state, rank);
    } else if (earlier == nullptr || earlier->CannotWriteWindows()) {
      return absl::OkStatus();
    }
  }
  return Refusal(state, local_ranks, rank, absl::StrCat("pid ", claim.pid()), obstacle);
}

}  // namespace expertd
