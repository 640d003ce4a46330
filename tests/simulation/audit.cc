#include "tests/simulation/audit.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace expertd::simulation {
namespace {

/// Above all of a meeting's own limits together.
constexpr absl::Duration kLongestMeeting = Seconds(120);

}  // namespace

void Audit::Acquit() {
  suspects_.reset();
  parked_.reset();
  sides_ = false;
  epochs_.erase(epochs_.begin(), epochs_.lower_bound(std::ranges::min(last_epochs_)));
}

bool Audit::Runs(int rank) {
  return world_.rank(rank).worker == Rank::Worker::kRunning && !world_.rank(rank).expelled;
}

void Audit::OnWrite(const GroupState& state, const action::Board& order) {
  const int rank = order.rank;
  if (std::holds_alternative<action::Board::Expel>(order.write) && !suspects_[rank]) {
    const v1::Absence absence = state.rank(rank).absence();
    if (absence != v1::ABSENCE_ACCUSED && absence != v1::ABSENCE_LEFT_BEHIND) return;
    if (parked_[rank] && state.bystander(rank)) return;
    // Innocent ranks that have gone on without the majority give way when that comes back.
    const bool outnumbered =
        sides_ && std::cmp_greater_equal(2 * suspects_.count(), world_.ranks());
    if (absence == v1::ABSENCE_LEFT_BEHIND && outnumbered) return;
    world_.Violate(absl::StrFormat("wrong blame: rank %d %s", rank, state.rank(rank).reason()));
  } else if (const auto* verdict = std::get_if<action::Board::Verdict>(&order.write)) {
    const Fault fault = FaultOf(verdict->finding);
    // A kernel that gives up by itself names whom it awaits. OnGiveUp() has judged that.
    const bool gave_up = Milliseconds(fault.found) > 2 * world_.scenario().timeout &&
                         verdict->finding.detail().empty();
    if (fault.cause == Cause::kPeerLeft || gave_up || suspects_[fault.rank]) return;
    world_.Violate(absl::StrFormat("wrong blame: a verdict names rank %d: %s", fault.rank,
                                   verdict->finding.detail()));
  } else if (const auto* gone = std::get_if<action::Board::Gone>(&order.write)) {
    if (suspects_[rank] || suspects_[gone->peer] || !Runs(gone->peer)) return;
    if (world_.rank(gone->peer).epoch != state.epoch().number()) return;
    world_.Violate(absl::StrFormat("wrong blame: rank %d goes on without rank %d, which runs", rank,
                                   gone->peer));
  }
}

void Audit::OnPrepare(int rank, const v1::Epoch& epoch) {
  const v1::Epoch& first = epochs_.try_emplace(epoch.number(), epoch).first->second;
  if (!std::ranges::equal(first.absent(), epoch.absent()) ||
      first.first_sequence() != epoch.first_sequence() || first.origin() != epoch.origin()) {
    world_.Violate(absl::StrFormat("two histories: two epochs have the number %d", epoch.number()));
  }
  for (const int absent : epoch.absent()) {
    if (!parked_[absent]) continue;
    world_.Violate(absl::StrFormat("wrong blame: a reset has not waited for rank %d", absent));
  }
  if (std::exchange(last_epochs_[rank], epoch.number()) < epoch.number()) return;
  world_.Violate(
      absl::StrFormat("two histories: rank %d goes back to epoch %d", rank, epoch.number()));
}

void Audit::OnConnect(int rank, const std::vector<std::string>& endpoint_addresses) {
  const uint64_t epoch = world_.rank(rank).epoch;
  std::vector<std::string> expected(world_.ranks(), std::to_string(epoch));
  for (const int absent : epochs_.at(epoch).absent()) expected[absent].clear();
  if (endpoint_addresses == expected) return;
  world_.Violate(absl::StrFormat(
      "two histories: rank %d connects to ranks that have not prepared epoch %d", rank, epoch));
}

void Audit::OnRun(int rank) {
  for (int other = 0; other < world_.ranks() && !sides_; ++other) {
    if (!Runs(other) || world_.rank(other).epoch >= world_.rank(rank).epoch) continue;
    world_.Violate(absl::StrFormat("two histories: rank %d runs on in epoch %d beside rank %d",
                                   other, world_.rank(other).epoch, rank));
  }
}

void Audit::OnGiveUp(int rank, int peer) {
  if (suspects_[rank]) return;
  world_.Violate(
      absl::StrFormat("endless wait: nobody has ended that of rank %d for rank %d", rank, peer));
}

void Audit::OnMeeting(int rank) {
  if (world_.now() - world_.rank(rank).since < kLongestMeeting) return;
  world_.Violate(absl::StrFormat("endless wait: rank %d is stuck in its join or reset", rank));
}

}  // namespace expertd::simulation
