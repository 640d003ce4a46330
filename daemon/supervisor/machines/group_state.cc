#include "daemon/supervisor/machines/group_state.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

/// Added to the version at a restore. It exceeds the reports made between any two checkpoints.
constexpr uint64_t kVersionsOfARun = uint64_t{1} << 40;

/// The fields of a rank's report to which the machines react.
auto Standing(const v1::RankReport& rank) {
  return std::tuple(rank.stage(), rank.pid(), rank.met(), rank.patient(), rank.newcomer(),
                    rank.returning(), rank.closing(), rank.absence(), rank.has_stopped_ms());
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

uint32_t OriginOf(const v1::Table& table, uint64_t epoch) {
  // Every site must derive the same value from the table's id, so no seeded hash will do.
  constexpr uint32_t kOddFactor = 0x9e3779b1;
  uint32_t origin = 0;
  for (const char digit : table.id()) origin = (origin + static_cast<uint8_t>(digit)) * kOddFactor;
  return origin + static_cast<uint32_t>(epoch / GroupState::kEpochStep +
                                        epoch % GroupState::kEpochStep * kOddFactor);
}

GroupState::GroupState(v1::Table table, int site, absl::Time now)
    : table_(std::move(table)),
      site_(site),
      masks_(table_.terms().policy() == v1::POLICY_MASK),
      node_starts_(NodeStarts(table_)),
      ranks_of_(sites()),
      ranks_(ranks()),
      contacts_(sites(), {.heard = now}),
      owed_to_(sites()),
      last_noted_(now) {
  // A daemon that takes another's place learns the epoch from its peers.
  const bool founder = table_.sites(site).generation() == 0;
  epoch_.set_number(latest_epoch_ = founder ? kEpochStep : 0);
  epoch_.set_first_sequence(table_.terms().first_sequence());
  epoch_.set_origin(OriginOf(table_, epoch_.number()));
  for (int index = 0; index < sites(); ++index) table_.mutable_sites(index)->set_index(index);
  const int initial = table_.terms().initial_ranks();
  for (int rank = 0; rank < ranks(); ++rank) {
    ranks_of_[site_of(rank)].push_back(rank);
    ranks_[rank].set_rank(rank);
    ranks_[rank].set_pid(table_.pids(rank));
    if (initial != 0 && rank >= initial && (founder || !is_peer(site_of(rank)))) {
      SetAbsent(rank, v1::STAGE_VACANT, v1::ABSENCE_NOT_YET, "has not joined yet");
      if (founder) epoch_.add_absent(rank);
      left_out_[rank] = absent_[rank] = founder;
      continue;
    }
    if (!is_own(rank)) continue;
    SetAbsent(rank, v1::STAGE_VACANT, founder ? v1::ABSENCE_WITHDRAWN : v1::ABSENCE_NODE_LOST,
              founder ? "withdrew its join" : "was lost with its node");
  }
}

int GroupState::node_of(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(node_starts_, rank) - node_starts_.begin()) - 1;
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

void GroupState::Replace(int site, const v1::Site& successor, absl::Time now) {
  // Keep our own entry in the table, or our reports would pass for the successor's.
  if (site == site_) {
    superseded_ = true;
    return End();
  }
  *table_.mutable_sites(site) = successor;
  table_.mutable_sites(site)->set_index(site);
  contacts_[site] = {.heard = now, .awaited = true};
  Vacate(site, "was lost with its node");
  Tell(site);
}

void GroupState::SetAddress(int site, const std::string& address) {
  if (table_.sites(site).address() == address) return;
  table_.mutable_sites(site)->set_address(address);
  unsaved_ = true;
}

void GroupState::End() {
  if (!std::exchange(ended_, true)) ++changes_;
}

bool GroupState::masked(int rank) const {
  if (!masks_ || !gone(rank) || unused(rank)) return false;
  return stage(rank) != v1::STAGE_WAITING || excluded(rank) || ranks_[rank].newcomer();
}

bool GroupState::bystander(int rank) const {
  const v1::Finding* finding = accusation(rank);
  return finding != nullptr && finding->bystander() && stage(rank) != v1::STAGE_VACANT &&
         !ranks_[rank].newcomer() && !ranks_[rank].engine_lost() && !stopped(rank) && !barred(rank);
}

const RankSet& GroupState::side() const {
  if (std::exchange(side_changes_, changes_) == changes_) return side_;
  side_.reset();
  hub_ = site_;
  for (int rank = ranks() - 1; rank >= 0 && epoch_.number() != 0; --rank) {
    const bool stays = stage(rank) <= v1::STAGE_RUNNING ||
                       (stage(rank) == v1::STAGE_WAITING && !ranks_[rank].returning());
    if (!stays || excluded(rank) || barred(rank) || silent(rank)) continue;
    side_[rank] = true;
    hub_ = site_of(rank);
  }
  return side_;
}

int GroupState::hub() const {
  side();
  return hub_;
}

void GroupState::SetStage(int rank, v1::Stage stage) {
  v1::RankReport& report = ranks_[rank];
  report.set_stage(stage);
  report.clear_absence();
  report.clear_reason();
  report.set_closing(false);
  if (stage == v1::STAGE_RUNNING) report.set_returning(false);
  if (!HasAddress(stage)) report.clear_endpoint_address();
  Announce();
}

void GroupState::SetAbsent(int rank, v1::Stage stage, v1::Absence absence,
                           absl::string_view reason) {
  SetStage(rank, stage);
  ranks_[rank].set_absence(absence);
  ranks_[rank].set_reason(std::string(reason));
  ranks_[rank].set_returning(true);
}

void GroupState::Learn(const v1::RankReport& report) {
  v1::RankReport& known = ranks_[report.rank()];
  if (Standing(known) != Standing(report)) {
    ++changes_;
    unsaved_ |= std::max(known.stage(), report.stage()) >= v1::STAGE_OUT;
  }
  known = report;
}

void GroupState::Vacate(int site, absl::string_view reason) {
  for (const int rank : ranks_of(site)) {
    if (stage(rank) == v1::STAGE_VACANT) continue;
    v1::RankReport report = ranks_[rank];
    report.set_stage(v1::STAGE_VACANT);
    report.set_absence(v1::ABSENCE_NODE_LOST);
    report.set_reason(std::string(reason));
    report.clear_lanes();
    Learn(report);
  }
}

void GroupState::SetEpoch(const v1::Epoch& epoch) {
  epoch_ = epoch;
  NoteEpoch(epoch.number());
  highest_entered_ = std::max(highest_entered_, epoch.number());
  findings_.clear();
  accused_.reset();
  absent_ = AbsentFrom(epoch_);
  left_out_ = absent_;
  lost_.reset();
  last_loss_ = last_stop_ = std::nullopt;
  for (Contact& contact : contacts_) contact.complaints.clear();
  for (v1::RankReport& rank : ranks_) rank.clear_lanes();
  Announce();
}

void GroupState::Enter(const v1::Epoch& epoch) {
  // This site's ranks cannot join the first epoch that a successor daemon hears of, which was begun
  // for their predecessors, nor an epoch that the site has already been in.
  if (epoch_.number() == 0 || epoch.number() <= highest_entered_) return Yield(epoch);
  events_.set_resets(events_.resets() + 1);
  SetEpoch(epoch);
  for (int rank = 0; rank < ranks(); ++rank) {
    // Two sites can begin epochs at once. A rank that the earlier one has called is not behind: its
    // meeting fails, and tries again.
    const bool in_reset = stage(rank) == v1::STAGE_WAITING || stage(rank) < v1::STAGE_RUNNING;
    if (!absent(rank) && (in_reset || !is_own(rank))) {
      // What a peer says of this epoch will replace this guess.
      SetStage(rank, v1::STAGE_CALLED);
    } else if (stage(rank) <= v1::STAGE_RUNNING && is_own(rank)) {
      SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_LEFT_BEHIND,
                "is masked: the others have reset the group without it");
    }
  }
}

void GroupState::Yield(const v1::Epoch& epoch) {
  SetEpoch(epoch);
  for (const int rank : own_ranks()) {
    ranks_[rank].set_returning(true);
    if (stage(rank) > v1::STAGE_RUNNING) continue;
    SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_LEFT_BEHIND,
              "is masked: it was on the smaller side of a partition");
  }
}

const v1::Finding* GroupState::accusation(int rank) const {
  return masks_ && accused_[rank] ? &findings_.at(rank) : nullptr;
}

const v1::Finding* GroupState::verdict() const {
  return masks_ || findings_.empty() ? nullptr : &findings_.begin()->second;
}

bool GroupState::Add(const v1::Finding& finding) {
  const Fault fault = FaultOf(finding);
  if (!InRange(fault.rank, ranks()) || !InRange(fault.subject, ranks())) return false;
  if (verdict() != nullptr) return false;
  if (accused_[fault.rank] && (finding.bystander() || !findings_.at(fault.rank).bystander()))
    return false;
  findings_[fault.rank] = finding;
  accused_[fault.rank] = true;
  if (fault.cause == Cause::kTimeout) events_.set_timeouts(events_.timeouts() + 1);
  // Calling the accused's daemon also reveals whether that daemon is silent.
  owed_to_hub_ = owed_to_[site_of(fault.rank)] = Revise();
  return true;
}

void GroupState::WriteOff(int rank) {
  if (absent_[rank]) return;
  absent_[rank] = true;
  ++changes_;
  unsaved_ = true;
}

bool GroupState::IsLost(int rank) const {
  if (active(rank) || left_out(rank) || bystander(rank)) return false;
  if (IsDeath(ranks_[rank].absence()) || stopped(rank)) return true;
  // An explicit mask of a healthy rank is no loss: whoever asked expects the others to go on.
  const v1::Finding* finding = accusation(rank);
  return finding != nullptr && FaultOf(*finding).cause != Cause::kMasked;
}

void GroupState::NoteSetbacks(absl::Time now) {
  std::optional<Setback> longest_stop;
  for (int rank = 0; rank < ranks(); ++rank) {
    Setback setback{rank, now, now};
    if (stopped(rank)) {
      const absl::Time known = is_own(rank) ? now : contacts_[site_of(rank)].heard;
      setback.since = known - absl::Milliseconds(ranks_[rank].stopped_ms());
      if (active(rank) && !accused_[rank] && (!longest_stop || setback.since < longest_stop->since))
        longest_stop = setback;
    }
    if (lost_[rank] || !IsLost(rank)) continue;
    lost_[rank] = true;
    last_loss_ = setback;
  }
  if (longest_stop) last_stop_ = longest_stop;
}

void GroupState::TakeOrders(const v1::Orders& orders) {
  if (orders.stamp() <= orders_.stamp()) return;
  orders_ = orders;
  barred_.reset();
  for (const int rank : orders.barred()) barred_[rank] = true;
  Revise();
}

void GroupState::NoteTime(absl::Time now) {
  constexpr absl::Duration kLongestGap = absl::Milliseconds(500);
  if (now - std::exchange(last_noted_, now) > kLongestGap) awake_since_ = now;
}

bool GroupState::IsBacklog(absl::Time heard) const {
  return heard < awake_since_ + absl::Milliseconds(200);
}

bool GroupState::outdated(int site) const {
  return site != site_ && (!contacts_[site].ever_heard || IsBacklog(contacts_[site].heard));
}

void GroupState::Hear(int site, uint64_t version, const RankSet& side, absl::Time now) {
  Contact& contact = contacts_[site];
  if (IsBacklog(contact.heard) && !IsBacklog(now)) ++changes_;
  if (std::exchange(contact.side, side) != side && (side & absent_).any()) ++changes_;
  contact.version = version;
  contact.heard = now;
  contact.ever_heard = true;
  contact.awaited = false;
  SetSilence(site, std::nullopt);
}

void GroupState::SetSilence(int site, std::optional<Silence> silence) {
  std::optional<Silence>& known = contacts_[site].silence;
  if (known.has_value() != silence.has_value()) ++changes_;
  if (known && silence) silence->since = known->since;
  known = std::move(silence);
}

void GroupState::SetComplaints(int site, std::vector<v1::Finding> complaints) {
  contacts_[site].complaints = std::move(complaints);
  if (site == site_) owed_to_hub_ = Revise();
}

RankSet GroupState::slow() const {
  RankSet slow;
  for (const Contact& contact : contacts_) {
    for (const int rank : contact.slow) slow[rank] = active(rank);
  }
  return slow;
}

uint64_t GroupState::owed(int site) const {
  const bool by_hub = hub() == site || hub() == site_;
  return std::max({owed_to_all_, owed_to_[site], by_hub ? owed_to_hub_ : 0});
}

uint64_t GroupState::Revise() {
  ++changes_;
  unsaved_ = true;
  return ++revision_;
}

void GroupState::Restore(const v1::Report& report, const v1::GroupEvents& events) {
  SetEpoch(report.epoch());
  highest_entered_ = latest_epoch_ = report.latest_epoch();
  // Forget which ranks started absent. The checkpoint lists those that still are.
  for (v1::RankReport& rank : ranks_) {
    rank.clear_stage();
    rank.clear_absence();
    rank.clear_returning();
  }
  for (const v1::RankReport& rank : report.ranks()) ranks_[rank.rank()] = rank;
  for (const v1::Finding& finding : report.findings()) Add(finding);
  TakeOrders(report.orders());
  for (int rank = 0; rank < ranks(); ++rank) lost_[rank] = IsLost(rank);
  version_ = report.version() + kVersionsOfARun;
  events_ = events;
}

}  // namespace expertd
