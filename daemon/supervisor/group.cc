// The consequences of a change of a group's state: for its ranks, its ledger, its boards and its
// peers.

#include "daemon/supervisor/group.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/common/log.h"
#include "daemon/supervisor/machines/explain.h"
#include "daemon/supervisor/names.h"
#include "kernels/protocol/atomics.h"

namespace expertd {

Group::Group(v1::Table table, int site, Peers* peers, Ledger ledger)
    : id_(table.id()),
      spans_(table.sites_size() > 1),
      peers_(peers),
      ledger_(std::move(ledger)),
      state_(std::move(table), site, SteadyNow()),
      lines_(state_.sites()),
      masked_(state_.ranks()),
      last_tick_(SteadyNow()) {
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    if (state_.is_own(rank)) seats_[rank];
  }
}

void Group::Accuse(const v1::Finding& finding) {
  if (!state_.Add(finding) || state_.masks()) return;
  Log(LogLevel::kError,
      absl::StrCat("group ", Quoted(state_.name()),
                   " is broken: ", ExplainFinding(state_, finding)),
      {{"group", state_.name()}, {"event", "broken"}});
}

void Group::React() {
  state_.WriteOffSilent();
  ended_ |= state_.deserted() || state_.superseded();
  PutOutAccused();
  if (!ended_) state_.BeginEpochIfDue();
  // A rank learns that it is out before any other goes on without it.
  TellThoseOut();
  NoteMasks();
  // A successor must know of an epoch, or of a rank that is gone, if a board does.
  Save();
  UpdateBoards();
  for (int site = 0; site < state_.sites(); ++site) {
    const bool behind = lines_[site].acknowledged < state_.revision();
    if (behind && state_.contact(site).silence.empty()) Call(site, absl::ZeroDuration());
  }
  changed_.SignalAll();
}

void Group::PutOutAccused() {
  for (const auto& [rank, seat] : seats_) {
    const v1::Finding* accusation = state_.accusation(rank);
    if (state_.stage(rank) > v1::STAGE_RUNNING) continue;
    if (state_.superseded()) {
      state_.SetStage(rank, v1::STAGE_OUT,
                      "is masked: another daemon has taken the place of its own");
    } else if (accusation != nullptr) {
      state_.SetStage(rank, v1::STAGE_OUT, "is masked: " + ExplainFinding(state_, *accusation));
    }
  }
}

void Group::TellThoseOut() {
  for (const auto& [rank, seat] : seats_) {
    if (seat.member == nullptr || seat.epoch == 0 || state_.stage(rank) != v1::STAGE_OUT) continue;
    seat.member->page().SetDetail(absl::StrCat("rank ", rank, " ", state_.rank(rank).reason()));
    seat.member->page().SetAbort(Abort::kMasked);
  }
}

void Group::NoteMasks() {
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    const bool masked = state_.masked(rank);
    if (masked && !masked_[rank]) {
      // Every group ends by its ranks' leaving, which must raise no alert.
      const bool fault = state_.rank(rank).reason() != kHasLeft;
      if (fault) state_.events().set_masks(state_.events().masks() + 1);
      Log(fault ? LogLevel::kWarning : LogLevel::kInfo,
          absl::StrFormat("group %s goes on without %s: %s", Quoted(state_.name()),
                          state_.Name(rank), ExplainAbsence(state_, rank)),
          {{"group", state_.name()}, {"rank", rank}, {"event", "masked"}});
    }
    masked_[rank] = masked || (masked_[rank] && state_.stage(rank) != v1::STAGE_RUNNING);
  }
}

void Group::Save() {
  if (std::exchange(saved_revision_, state_.revision()) == state_.revision()) return;
  wire::SavedGroup saved;
  *saved.mutable_table() = state_.table();
  *saved.mutable_report() = state_.MakeReport();
  *saved.mutable_events() = state_.events();
  ledger_.Write(saved);
}

void Group::UpdateBoards() {
  uint64_t waiting = 0;
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    waiting +=
        state_.stage(rank) == v1::STAGE_WAITING && !state_.barred(rank) && !state_.silent(rank);
  }
  for (auto& [rank, seat] : seats_) {
    if (seat.member == nullptr || seat.member->cancelled()) continue;
    StoreRelease(seat.member->page().board().waiting, waiting);
    UpdateBoard(rank, seat);
  }
}

void Group::UpdateBoard(int rank, Seat& seat) {
  const BoardPage& page = seat.member->page();
  const v1::Orders& orders = state_.orders();
  if (std::exchange(seat.orders_stamp, orders.stamp()) != orders.stamp() &&
      orders.timeout_ms() > 0) {
    page.SetTimeout(absl::Milliseconds(orders.timeout_ms()));
  }
  if (state_.stage(rank) > v1::STAGE_RUNNING) return;
  if (std::exchange(seat.epoch, state_.epoch().number()) != state_.epoch().number()) {
    page.Clear();
    seat.told_gone.assign(state_.ranks(), false);
    state_.own_rank(rank).set_engine_lost(false);
  }
  if (const v1::Finding* verdict = state_.verdict()) {
    page.SetDetail(verdict->detail());
    page.SetVerdict(verdict->revocation());
  }
  for (int other = 0; other < state_.ranks(); ++other) {
    if (seat.told_gone[other] || !state_.gone(other)) continue;
    seat.told_gone[other] = true;
    page.SetGone(other);
  }
}

void Group::AwaitChange() { changed_.WaitWithTimeout(&mutex_, kCancelCheck); }

}  // namespace expertd
