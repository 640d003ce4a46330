#include "daemon/supervisor/joining/pending_group.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/common/secret.h"
#include "daemon/supervisor/joining/transport_choice.h"
#include "daemon/supervisor/machines/group_state.h"
#include "daemon/supervisor/machines/names.h"

namespace expertd {
namespace {

std::string Holder(const v1::Enrolment& claim) {
  const std::string& node = claim.site().name();
  const bool may_span = !claim.join().rendezvous().empty();
  return absl::StrCat("pid ", claim.pid(), may_span ? " of node " + node : "");
}

/// Whether a disagreement can wait for Seal(), which refuses all ranks together. Not if the ranks
/// differ on the group's size or on using a rendezvous, since they may then never all arrive.
bool LeavesAgreementToSeal(const v1::JoinRequest& present, const v1::JoinRequest& newcomer) {
  return newcomer.fail_together() && present.ranks() == newcomer.ranks() &&
         InitialRanks(present) == InitialRanks(newcomer) &&
         present.rendezvous().empty() == newcomer.rendezvous().empty();
}

/// Assigns ranks that start absent to nodes now, since kernels and captured graphs fix which ranks
/// share a node. They fill the last node, and then new sites that have no daemon yet.
void PlaceAbsentRanks(v1::Table& table) {
  const std::vector<int> starts = NodeStarts(table);
  const int ranks = table.terms().ranks();
  int largest = 0;
  for (size_t node = 1; node < starts.size(); ++node)
    largest = std::max(largest, starts[node] - starts[node - 1]);
  int each = table.terms().node_ranks();
  if (each == 0) each = table.sites_size() == 1 && ranks <= kMaxNodeRanks ? ranks : largest;
  int site = table.site_of(table.site_of_size() - 1);
  for (int first = starts[starts.size() - 2]; table.site_of_size() < ranks;) {
    if (table.site_of_size() - first >= each) {
      first = table.site_of_size();
      site = table.sites_size();
      table.add_sites()->set_unclaimed(true);
    }
    table.add_site_of(site);
    table.add_pids(0);
  }
}

/// What can only be checked once the nodes and the transport are known.
absl::Status CheckSettled(const v1::Table& table, std::span<const v1::Enrolment> claims) {
  const std::vector<int> starts = NodeStarts(table);
  const int nodes = static_cast<int>(starts.size()) - 1;
  for (int node = 0; node < nodes; ++node) {
    if (starts[node + 1] - starts[node] <= kMaxNodeRanks) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "ranks %d to %d of group %s are all on node %s, but a node holds at most %d", starts[node],
        starts[node + 1] - 1, Quoted(table.terms().group()),
        table.sites(table.site_of(starts[node])).name(), kMaxNodeRanks));
  }
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan first,
                           SettleJoin(table.terms(), nodes, table.transport()));
  for (const v1::Enrolment& claim : claims) {
    EXPERTD_ASSIGN_OR_RETURN(const JoinPlan plan,
                             SettleJoin(claim.join(), nodes, table.transport()));
    EXPERTD_RETURN_IF_ERROR(CheckAgreement(first, plan));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckUser(uint32_t owner, const v1::Enrolment& claim) {
  if (!claim.has_uid() || claim.uid() == owner) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "group %s belongs to uid %d, so a worker of uid %d cannot take its rank %d; choose another "
      "name, or start expertd with --mix-users",
      Quoted(claim.join().group()), owner, claim.uid(), claim.join().rank()));
}

absl::Status PendingGroup::Add(const JoinPlan& plan, const v1::Enrolment& claim, bool ready) {
  if (absl::Status conflict = FindConflict(plan, claim); !conflict.ok()) {
    last_refusal_ = conflict;
    return conflict;
  }
  ranks_[plan.rank()] = {.plan = plan, .claim = claim};
  ++claims_;
  if (ready) SetReady(claim);
  return absl::OkStatus();
}

absl::Status PendingGroup::FindConflict(const JoinPlan& plan, const v1::Enrolment& claim) const {
  const auto owned =
      std::ranges::find_if(ranks_, [](const RankClaim& entry) { return entry.claim.has_uid(); });
  if (owned != ranks_.end()) EXPERTD_RETURN_IF_ERROR(CheckUser(owned->claim.uid(), claim));
  const auto present =
      std::ranges::find_if(ranks_, [](const RankClaim& entry) { return !!entry.plan; });
  const JoinPlan& theirs = present == ranks_.end() ? terms_ : *present->plan;
  if (!LeavesAgreementToSeal(theirs.request, plan.request)) {
    EXPERTD_RETURN_IF_ERROR(CheckAgreement(theirs, plan));
  }
  const RankClaim& entry = ranks_[plan.rank()];
  if (!entry.plan) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat("%s is taken by %s, so %s cannot have it",
                                                  RankOfGroup(plan.rank(), plan.request.group()),
                                                  Holder(entry.claim), Holder(claim)));
}

void PendingGroup::SetReady(const v1::Enrolment& claim) {
  RankClaim& entry = ranks_[claim.join().rank()];
  entry.claim = claim;
  entry.ready = true;
}

void PendingGroup::Remove(int rank, absl::string_view reason) {
  claims_ -= ranks_[rank].plan ? 1 : 0;
  ranks_[rank] = {.withdrawal = std::string(reason)};
}

void PendingGroup::RefuseAll(const absl::Status& reason) {
  for (RankClaim& entry : ranks_) {
    entry.ready = false;
    entry.refusal = reason;
  }
}

const v1::Enrolment* PendingGroup::claim(int rank) const {
  return InRange(rank, std::ssize(ranks_)) && ranks_[rank].plan ? &ranks_[rank].claim : nullptr;
}

std::span<const PendingGroup::RankClaim> PendingGroup::founders() const {
  return std::span(ranks_).first(InitialRanks(terms_.request));
}

bool PendingGroup::full() const {
  return std::ranges::all_of(founders(),
                             [](const RankClaim& entry) { return entry.plan.has_value(); });
}

bool PendingGroup::complete() const { return std::ranges::all_of(founders(), &RankClaim::ready); }

absl::StatusOr<v1::Table> PendingGroup::Seal() const {
  v1::Table table;
  EXPERTD_ASSIGN_OR_RETURN(*table.mutable_id(), NewSecret());
  std::vector<v1::Enrolment> claims;
  for (const RankClaim& entry : founders()) {
    const v1::Site& site = claims.emplace_back(entry.claim).site();
    const auto found = std::ranges::find(table.sites(), site.daemon(), &v1::Site::daemon);
    table.add_site_of(static_cast<int32_t>(found - table.sites().begin()));
    if (found == table.sites().end()) *table.add_sites() = site;
    table.add_pids(entry.claim.pid());
    if (entry.claim.has_uid()) table.set_uid(entry.claim.uid());
  }
  *table.mutable_terms() = claims[0].join();
  // ChooseTransport() assumes that the ranks agree, so check that first.
  EXPERTD_ASSIGN_OR_RETURN(const JoinPlan first, SettleJoin(table.terms()));
  for (const v1::Enrolment& claim : claims) {
    EXPERTD_ASSIGN_OR_RETURN(const JoinPlan plan, SettleJoin(claim.join()));
    EXPERTD_RETURN_IF_ERROR(CheckAgreement(first, plan));
  }
  PlaceAbsentRanks(table);
  if (table.sites_size() > 1) EXPERTD_RETURN_IF_ERROR(ChooseTransport(claims, table));
  EXPERTD_RETURN_IF_ERROR(CheckSettled(table, claims));
  return table;
}

absl::Status PendingGroup::TimeoutError(const JoinPlan& plan) const {
  constexpr size_t kMaxReasons = 8;
  std::vector<int> absent;
  std::vector<std::string> reasons;
  for (int rank = 0; rank < std::ssize(founders()); ++rank) {
    const RankClaim& entry = ranks_[rank];
    if (entry.plan) continue;
    if (entry.withdrawal.empty()) {
      absent.push_back(rank);
    } else if (reasons.size() < kMaxReasons) {
      reasons.push_back(absl::StrCat("rank ", rank, " came but ", entry.withdrawal));
    }
  }
  if (!absent.empty()) {
    reasons.insert(
        reasons.begin(),
        absl::StrCat(ListRanks(absent), absent.size() == 1 ? " has" : " have", " not joined"));
  }
  if (!last_refusal_.ok()) {
    reasons.push_back(absl::StrCat("a join was refused: ", last_refusal_.message()));
  }
  return TimedOut(Purpose::kJoin, plan.rank(), plan.request.group(), plan.timeout(),
                  absl::StrJoin(reasons, "; "));
}

}  // namespace expertd
