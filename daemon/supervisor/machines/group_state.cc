#include "daemon/supervisor/machines/group_state.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/clock.h"

namespace expertd {
namespace {

/// Every site works this out from the table's random id, so it cannot be a hash that is seeded.
uint32_t FirstOrigin(const v1::Table& table) {
  constexpr uint32_t kOddFactor = 0x9e3779b1;
  uint32_t origin = 0;
  for (const char digit : table.id()) origin = (origin + static_cast<uint8_t>(digit)) * kOddFactor;
  return origin;
}

}  // namespace

std::vector<int> NodeStarts(const v1::Table& table) {
  std::vector<int> starts;
  for (int rank = 0; rank < table.site_of_size(); ++rank) {
    if (rank == 0 || table.site_of(rank) != table.site_of(rank - 1)) starts.push_back(rank);
  }
  starts.push_back(table.site_of_size());
  return starts;
}

GroupState::GroupState(v1::Table table, int site, absl::Time now)
    : table_(std::move(table)),
      site_(site),
      node_starts_(NodeStarts(table_)),
      ranks_(ranks()),
      contacts_(sites(), {.heard = now}),
      absent_(ranks()) {
  // A daemon that takes another's place learns the epoch from its peers.
  const bool founder = table_.sites(site).generation() == 0;
  epoch_.set_number(founder ? kEpochStep : 0);
  epoch_.set_first_sequence(table_.terms().first_sequence());
  epoch_.set_origin(FirstOrigin(table_));
  for (int rank = 0; rank < ranks(); ++rank) {
    ranks_[rank].set_rank(rank);
    ranks_[rank].set_pid(table_.pids(rank));
    if (!is_own(rank)) continue;
    ranks_[rank].set_stage(v1::STAGE_VACANT);
    ranks_[rank].set_reason(founder ? "withdrew its join" : "was lost with its node");
  }
}

void GroupState::Restore(const v1::Report& report, const v1::GroupEvents& events) {
  Enter(report.epoch());
  for (const v1::RankReport& rank : report.ranks()) ranks_[rank.rank()] = rank;
  for (const v1::Finding& finding : report.findings()) Add(finding);
  orders_ = report.orders();
  version_ = report.version();
  events_ = events;
}

int GroupState::node_of(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(node_starts_, rank) - node_starts_.begin()) - 1;
}

void GroupState::SetStage(int rank, v1::Stage stage, absl::string_view reason) {
  v1::RankReport& report = ranks_[rank];
  report.set_stage(stage);
  report.set_reason(std::string(reason));
  report.set_closing(false);
  if (stage != v1::STAGE_PREPARED && stage != v1::STAGE_CONNECTED) report.clear_card();
  Touch();
}

bool GroupState::masked(int rank) const {
  if (!masks() || !gone(rank)) return false;
  return stage(rank) != v1::STAGE_WAITING || excluded(rank) || ranks_[rank].newcomer();
}

bool GroupState::barred(int rank) const {
  return std::ranges::find(orders_.barred(), rank) != orders_.barred().end();
}

const v1::Finding* GroupState::accusation(int rank) const {
  const auto found = findings_.find(rank);
  return masks() && found != findings_.end() ? &found->second : nullptr;
}

const v1::Finding* GroupState::verdict() const {
  return masks() || findings_.empty() ? nullptr : &findings_.begin()->second;
}

bool GroupState::deserted() const {
  return std::ranges::all_of(ranks_, [](const v1::RankReport& rank) {
    return rank.stage() == v1::STAGE_VACANT || rank.newcomer();
  });
}

std::string GroupState::Describe(int rank) const {
  const int pid = ranks_[rank].pid();
  std::string process = pid == 0 ? "" : absl::StrCat("pid ", pid);
  if (sites() == 1) return process;
  return absl::StrCat("node ", table_.sites(site_of(rank)).name(), pid == 0 ? "" : ", ", process);
}

std::string GroupState::Name(int rank) const {
  const std::string words = Describe(rank);
  return absl::StrCat("rank ", rank, words.empty() ? "" : " (" + words + ")");
}

bool GroupState::Add(const v1::Finding& finding) {
  const Fault fault = FaultOf(finding);
  if (!InRange(fault.rank, ranks()) || !InRange(fault.subject, ranks())) return false;
  if (verdict() != nullptr || !findings_.try_emplace(fault.rank, finding).second) return false;
  if (fault.cause == Cause::kTimeout) events_.set_timeouts(events_.timeouts() + 1);
  Touch();
  return true;
}

void GroupState::WriteOffSilent() {
  for (const auto& [rank, finding] : findings_) {
    if (masks() && silent(rank)) absent_[rank] = true;
  }
}

void GroupState::BeginEpochIfDue() {
  if (epoch_.number() == 0) return;
  v1::Epoch next;
  // The leader is the site of the best rank: one that must take part is the same for all who look.
  std::pair best(true, sites());
  bool patient = false;
  bool straggler = false;
  uint64_t sequence = epoch_.first_sequence();
  for (int rank = 0; rank < ranks(); ++rank) {
    const v1::RankReport& report = ranks_[rank];
    const bool waits = report.stage() == v1::STAGE_WAITING && !barred(rank);
    for (const v1::LaneReport& lane : report.lanes()) {
      sequence = std::max(sequence, ProgressSequence(lane.posted()) % kMaxFirstSequence);
    }
    if (waits && !silent(rank)) {
      patient |= report.patient();
      if (!report.newcomer()) best = std::min(best, {excluded(rank), site_of(rank)});
      continue;
    }
    // A lost supervisor masks nobody.
    if (!masks() || (waits && !excluded(rank)) || !gone(rank)) return;
    straggler |= report.stage() != v1::STAGE_VACANT && !silent(rank) && !barred(rank);
    next.add_absent(rank);
  }
  if (best.second != site_ || (patient && straggler)) return;
  next.set_number((epoch_.number() / kEpochStep + 2) * kEpochStep - 1 - site_);
  next.set_first_sequence((sequence + 1) % kMaxFirstSequence);
  // No handle of an earlier epoch can pass for one of this.
  next.set_origin(epoch_.origin() + 1);
  Enter(next);
}

void GroupState::Enter(const v1::Epoch& epoch) {
  if (epoch_.number() != 0) events_.set_resets(events_.resets() + 1);
  epoch_ = epoch;
  ForgetFindings();
  for (Contact& contact : contacts_) contact.complaints.clear();
  for (int rank = 0; rank < ranks(); ++rank) {
    const v1::Stage before = stage(rank);
    ranks_[rank].clear_lanes();
    if (!absent(rank) && (before == v1::STAGE_WAITING || !is_own(rank))) {
      // What a peer says of this epoch will replace this guess.
      SetStage(rank, v1::STAGE_CALLED);
    } else if (before <= v1::STAGE_RUNNING && is_own(rank)) {
      SetStage(rank, v1::STAGE_OUT, "is masked: the others have reset the group without it");
    }
  }
  Touch();
}

void GroupState::ForgetFindings() {
  findings_.clear();
  absent_.assign(ranks(), false);
  for (const int rank : epoch_.absent()) absent_[rank] = true;
}

void GroupState::Replace(int site, const v1::Site& successor, absl::Time now) {
  *table_.mutable_sites(site) = successor;
  superseded_ |= site == site_;
  if (site == site_) return;
  contacts_[site] = {.heard = now};
  Vacate(site, "was lost with its node");
  Touch();
}

void GroupState::Vacate(int site, absl::string_view reason) {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (site_of(rank) != site || stage(rank) == v1::STAGE_VACANT) continue;
    ranks_[rank].set_stage(v1::STAGE_VACANT);
    ranks_[rank].set_reason(std::string(reason));
    ranks_[rank].clear_lanes();
  }
}

v1::Report GroupState::MakeReport() {
  v1::Report report;
  report.set_group(name());
  report.set_id(table_.id());
  report.set_site(site_);
  *report.mutable_sites() = table_.sites();
  report.set_version(version_ = NextStamp(version_));
  *report.mutable_epoch() = epoch_;
  *report.mutable_orders() = orders_;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (is_own(rank)) *report.add_ranks() = ranks_[rank];
  }
  for (const auto& [rank, finding] : findings_) *report.add_findings() = finding;
  const Contact& own = contacts_[site_];
  report.mutable_complaints()->Add(own.complaints.begin(), own.complaints.end());
  report.mutable_slow()->Add(own.slow.begin(), own.slow.end());
  return report;
}

bool GroupState::WellFormed(const v1::Report& report) const {
  const auto is_rank = [this](int64_t rank) { return InRange(rank, ranks()); };
  const auto is_theirs = [&](const v1::RankReport& rank) {
    return is_rank(rank.rank()) && site_of(rank.rank()) == report.site() &&
           rank.lanes_size() <= kLanes &&
           std::ranges::all_of(rank.lanes(), is_rank, &v1::LaneReport::waiting_for);
  };
  const auto is_link = [&](const v1::Finding& link) {
    return is_rank(FaultOf(link).rank) && is_rank(FaultOf(link).subject);
  };
  return report.sites_size() == sites() && InRange(report.site(), sites()) &&
         report.site() != site_ && std::ranges::all_of(report.ranks(), is_theirs) &&
         std::ranges::all_of(report.epoch().absent(), is_rank) &&
         std::ranges::all_of(report.complaints(), is_link);
}

bool GroupState::Shuns(int site) const {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (site_of(rank) == site && !excluded(rank)) return false;
  }
  return true;
}

bool GroupState::Outweighs(const v1::Report& report) const {
  std::vector<bool> theirs(ranks(), true);
  std::vector<bool> ours(ranks());
  for (const int rank : report.epoch().absent()) theirs[rank] = false;
  for (const v1::Finding& finding : report.findings()) {
    if (InRange(FaultOf(finding).rank, ranks())) theirs[FaultOf(finding).rank] = false;
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    ours[rank] = !excluded(rank);
    if (ours[rank] && theirs[rank]) return false;
  }
  const auto size = [](const std::vector<bool>& part) {
    return std::count(part.begin(), part.end(), true);
  };
  // Of equal parts, that with the lowest rank.
  return size(theirs) != size(ours) ? size(theirs) > size(ours) : theirs > ours;
}

bool GroupState::Merge(const v1::Report& report, absl::Time now) {
  if (superseded_ || !WellFormed(report)) return false;
  for (int site = 0; site < sites(); ++site) {
    const v1::Site& theirs = report.sites(site);
    if (theirs.generation() > table_.sites(site).generation()) Replace(site, theirs, now);
  }
  const v1::Site& sender = report.sites(report.site());
  Contact& contact = contacts_[report.site()];
  if (superseded_ || sender.daemon() != table_.sites(report.site()).daemon() ||
      report.version() <= contact.version) {
    return false;
  }
  table_.mutable_sites(report.site())->set_address(sender.address());
  contact.version = report.version();
  contact.heard = now;
  contact.ever_heard = true;
  contact.silence.clear();
  contact.slow.assign(report.slow().begin(), report.slow().end());
  if (report.orders().stamp() > orders_.stamp()) {
    orders_ = report.orders();
    Touch();
  }

  if (report.epoch().number() > epoch_.number()) Enter(report.epoch());
  const bool current = report.epoch().number() == epoch_.number();
  for (const v1::RankReport& rank : report.ranks()) {
    if (current || absent(rank.rank())) ranks_[rank.rank()] = rank;
  }
  // The two sides of a cut have masked each other. When it heals, only the smaller gives way.
  if (current && masks() && Shuns(report.site()) && Outweighs(report)) ForgetFindings();
  if (current && !Shuns(report.site())) {
    for (const v1::Finding& finding : report.findings()) Add(finding);
    contact.complaints.assign(report.complaints().begin(), report.complaints().end());
  }
  return true;
}

}  // namespace expertd
