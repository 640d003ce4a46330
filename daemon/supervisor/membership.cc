#include "daemon/supervisor/membership.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/convert.h"

namespace expertd {

Membership::Membership(JoinPlan founder)
    : terms_(std::move(founder)), seats_(terms_.layout.ranks) {}

absl::Status Membership::CheckNewcomer(const JoinPlan& plan, pid_t pid) {
  absl::Status conflict = FindConflict(plan, pid);
  if (!conflict.ok()) last_refusal_ = conflict;
  return conflict;
}

absl::Status Membership::FindConflict(const JoinPlan& plan, pid_t pid) const {
  const auto present =
      std::ranges::find_if(seats_, [](const Seat& seat) { return seat.member != nullptr; });
  EXPERTD_RETURN_IF_ERROR(
      CheckAgreement(present == seats_.end() ? terms_ : present->member->plan(), plan));
  const Member* holder = seats_[plan.rank()].member.get();
  if (holder == nullptr) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat("%s is taken by pid %d, so pid %d cannot have it",
                                                  holder->name(), holder->connection().peer.pid,
                                                  pid));
}

void Membership::Add(std::shared_ptr<Member> member) {
  Seat& seat = seats_[member->plan().rank()];
  seat = {.state = v1::RANK_STATE_JOINING, .member = std::move(member)};
}

void Membership::SetWindow(int rank, Fd window) {
  seats_[rank].window = std::make_shared<Fd>(std::move(window));
  complete_ = std::ranges::all_of(seats_, [](const Seat& seat) { return seat.window != nullptr; });
}

void Membership::Remove(int rank, absl::string_view reason) {
  if (complete_) {
    seats_[rank].state = v1::RANK_STATE_LEFT;
    TellPeersGone(rank);
  } else {
    seats_[rank] = {.withdrawal = std::string(reason)};
  }
}

void Membership::LoseEngine(int rank) {
  Seat& seat = seats_[rank];
  seat.state = v1::RANK_STATE_ENGINE_LOST;
  if (complete_) {
    TellPeersGone(rank);
  } else {
    seat.window = nullptr;
  }
}

void Membership::TellPeersGone(int rank) {
  for (const Seat& seat : seats_) {
    if (seat.member->plan().rank() != rank) seat.member->page().SetGone(rank);
  }
}

bool Membership::full() const {
  return std::ranges::all_of(seats_, [](const Seat& seat) { return seat.member != nullptr; });
}

bool Membership::dissolving() const {
  return complete_ && std::ranges::any_of(seats_, [](const Seat& seat) {
           return seat.state == v1::RANK_STATE_LEFT || seat.state == v1::RANK_STATE_ENGINE_LOST;
         });
}

bool Membership::finished() const { return std::ranges::all_of(seats_, &Seat::vacated); }

Roster Membership::roster() const {
  Roster roster;
  for (const Seat& seat : seats_) {
    roster.windows.push_back(seat.window);
    roster.worker_pids.push_back(seat.member->connection().peer.pid);
  }
  return roster;
}

absl::Status Membership::TimeoutError(const Member& member) const {
  std::vector<std::string> absent;
  std::vector<std::string> reasons;
  for (size_t rank = 0; rank < seats_.size(); ++rank) {
    const Seat& seat = seats_[rank];
    if (seat.member != nullptr) continue;
    if (seat.withdrawal.empty()) {
      absent.push_back(absl::StrCat("rank ", rank));
    } else {
      reasons.push_back(absl::StrCat("rank ", rank, " came but ", seat.withdrawal));
    }
  }
  if (!absent.empty()) {
    reasons.insert(reasons.begin(),
                   absl::StrCat(absl::StrJoin(absent, ", "), absent.size() == 1 ? " has" : " have",
                                " not joined"));
  }
  if (!last_refusal_.ok()) {
    reasons.push_back(absl::StrCat("a join was refused: ", last_refusal_.message()));
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "the join of ", member.name(), " timed out after ",
      absl::FormatDuration(member.plan().timeout()), ": ", absl::StrJoin(reasons, "; ")));
}

std::string Membership::NameRemaining() const {
  std::vector<std::string> names;
  for (const Seat& seat : seats_) {
    if (seat.vacated()) continue;
    names.push_back(absl::StrFormat("rank %d (pid %d)", seat.member->plan().rank(),
                                    seat.member->connection().peer.pid));
  }
  return absl::StrJoin(names, ", ");
}

v1::GroupStatus Membership::Describe() const {
  v1::GroupStatus status;
  status.set_name(terms_.request.group());
  status.set_backend(terms_.request.backend());
  *status.mutable_layout() = ToProto(terms_.layout);
  for (const Seat& seat : seats_) {
    v1::RankStatus rank = seat.member != nullptr ? seat.member->Describe() : v1::RankStatus();
    rank.set_rank(status.ranks_size());
    rank.set_state(seat.state);
    *status.add_ranks() = std::move(rank);
  }
  return status;
}

}  // namespace expertd
