#include "daemon/supervisor/machines/group_machine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/epochs.h"
#include "daemon/supervisor/machines/reports.h"

namespace expertd {
namespace {

/// Whether no worker is left that could reset the group.
bool IsDeserted(const GroupState& state) {
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (state.stage(rank) != v1::STAGE_VACANT && !state.rank(rank).newcomer()) return false;
  }
  return true;
}

}  // namespace

GroupMachine::GroupMachine(v1::Table table, int site, absl::Time now)
    : state_(std::move(table), site, now), gossip_(state_.sites()) {}

Actions GroupMachine::Attach(const std::map<int, int>& workers, bool newcomers, absl::Time now) {
  for (const auto& worker : workers) {
    const int rank = worker.first;
    boards_.Attach(rank);
    watchdog_.Restart(rank, now);
    newcomers ? state_.SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_JOINING, "is joining")
              : state_.SetStage(rank, v1::STAGE_CALLED);
    state_.Edit(rank, [&](v1::RankReport& own) {
      own.set_pid(worker.second);
      own.set_newcomer(newcomers);
      own.set_returning(newcomers);
      own.set_engine_lost(false);
      own.clear_stopped_ms();
    });
  }
  return React({state_, now});
}

Actions GroupMachine::Restore(const v1::Report& checkpoint, const v1::GroupEvents& events,
                              std::span<const int> adopted, const std::string& address,
                              absl::Time now) {
  state_.Restore(checkpoint, events);
  state_.SetAddress(state_.own_site(), address);
  for (int rank = 0; rank < state_.ranks(); ++rank)
    noted_[rank] = state_.masked(rank) || state_.rank(rank).returning();
  for (const int rank : state_.own_ranks()) {
    const v1::Stage stage = state_.stage(rank);
    if (std::ranges::count(adopted, rank) == 0) {
      if (stage == v1::STAGE_VACANT) continue;
      state_.SetAbsent(rank, v1::STAGE_VACANT, v1::ABSENCE_ENGINE_LOST, "was lost with its engine");
      continue;
    }
    // A rank that stands by has been in no epoch of the group's.
    const bool stands_by = state_.rank(rank).absence() == v1::ABSENCE_JOINING;
    boards_.Attach(rank, stands_by ? 0 : state_.epoch().number());
    watchdog_.Restart(rank, now);
    if (stage != v1::STAGE_OUT && (stage != v1::STAGE_RUNNING || state_.rank(rank).closing())) {
      state_.SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_RESET_FAILED,
                       "was in a reset when its supervisor ended");
      noted_[rank] = true;
    }
  }
  return React({state_, now});
}

Actions GroupMachine::Close(int rank, absl::Time now) {
  state_.Edit(rank, [](v1::RankReport& own) { own.set_closing(true); });
  return React({state_, now});
}

Actions GroupMachine::Vacate(int rank, v1::Absence absence, const std::string& reason,
                             absl::Time now) {
  Turn turn{state_, now};
  watchdog_.TakeLastFailure(turn, rank);
  meetings_.erase(rank);
  boards_.Detach(rank);
  state_.SetAbsent(rank, v1::STAGE_VACANT, absence, reason);
  return React(std::move(turn));
}

Actions GroupMachine::LoseEngine(int rank, absl::Time now) {
  state_.SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_ENGINE_LOST, "has lost its engine");
  state_.Edit(rank, [](v1::RankReport& own) { own.set_engine_lost(true); });
  return React({state_, now});
}

void GroupMachine::CountEngineRestart() {
  state_.events().set_engine_restarts(state_.events().engine_restarts() + 1);
}

Actions GroupMachine::Meet(int rank, const Meeting::Terms& terms, absl::Time now) {
  Turn turn{state_, now};
  watchdog_.TakeLastFailure(turn, rank);
  meetings_.try_emplace(rank, turn, rank, terms);
  return React(std::move(turn));
}

Actions GroupMachine::OnTaskDone(int rank, absl::StatusOr<std::string> endpoint_address,
                                 absl::Time now) {
  Turn turn{state_, now};
  if (const auto meeting = meetings_.find(rank); meeting != meetings_.end())
    meeting->second.OnTaskDone(turn, std::move(endpoint_address));
  return React(std::move(turn));
}

Actions GroupMachine::Withdraw(int rank, const absl::Status& status, absl::Time now) {
  Turn turn{state_, now};
  if (const auto meeting = meetings_.find(rank); meeting != meetings_.end())
    meeting->second.Finish(turn, status);
  return React(std::move(turn));
}

void GroupMachine::Observe(int rank, const BoardSample& sample, absl::Time now) {
  if (const std::optional<absl::Duration> stopped = sample.worker_stopped) {
    v1::RankReport& own = state_.readings(rank);
    const bool runs = *stopped == absl::ZeroDuration();
    if (runs == own.has_stopped_ms()) state_.Announce();
    runs ? own.clear_stopped_ms() : own.set_stopped_ms(absl::ToInt64Milliseconds(*stopped));
  }
  if (boards_.IsCurrent(state_, rank)) watchdog_.Observe(state_, rank, sample, now);
}

void GroupMachine::OnLinkError(LinkError error, absl::Time now) {
  watchdog_.OnLinkError(state_, std::move(error), now);
}

Actions GroupMachine::Tick(absl::Time now) {
  Turn turn{state_, now};
  gossip_.Tick(turn);
  state_.NoteSetbacks(now);
  busy_ = watchdog_.Tick(turn, gossip_);
  return React(std::move(turn), /*tick=*/true);
}

absl::Duration GroupMachine::tick_interval() const {
  return busy_ || !meetings_.empty() ? kBusyTick : kIdleTick;
}

Actions GroupMachine::OnReport(const v1::Report& report, absl::Time now) {
  Merge(state_, report, now);
  return React({state_, now});
}

v1::Report GroupMachine::Answer(const v1::Report& report) {
  return MakeReport(state_, report.site());
}

Actions GroupMachine::OnAnswer(const action::Call::Ticket& ticket,
                               const absl::StatusOr<v1::Report>& answer, absl::Time now) {
  Turn turn{state_, now};
  gossip_.OnAnswer(turn, ticket, answer);
  return React(std::move(turn));
}

Actions GroupMachine::Ask(int site, absl::Duration interval, absl::Time now) {
  gossip_.Ask(site, interval);
  return React({state_, now});
}

Actions GroupMachine::AskAll(absl::Time start, bool& unheard, absl::Time now) {
  unheard = gossip_.AskAll(state_, start);
  return React({state_, now});
}

Actions GroupMachine::Cede(int site, v1::Site successor, uint64_t stamp, absl::Time now) {
  Turn turn{state_, now};
  const v1::Site& holder = state_.table().sites(site);
  successor.set_generation(std::max(holder.generation() + 1, stamp));
  turn.actions.emplace_back(
      action::Log{LogLevel::kInfo,
                  absl::StrFormat("node %s takes the place of node %s in group %s",
                                  successor.name(), holder.name(), Quoted(state_.name())),
                  "node_replaced"});
  state_.Replace(site, successor, now);
  state_.Announce();
  return React(std::move(turn));
}

Actions GroupMachine::Mask(int rank, int by, absl::Time now) {
  Turn turn{state_, now};
  if (!state_.gone(rank)) {
    Accuse(turn, MakeFinding(Revocation::For(Cause::kMasked, rank, by),
                             absl::StrCat("rank ", by, " has masked it")));
  }
  return React(std::move(turn));
}

Actions GroupMachine::Bar(int rank, bool barred, uint64_t stamp, absl::Time now) {
  v1::Orders orders = state_.orders();
  auto& ranks = *orders.mutable_barred();
  ranks.erase(std::remove(ranks.begin(), ranks.end(), rank), ranks.end());
  if (barred) ranks.Add(rank);
  return Order(std::move(orders), stamp, now);
}

Actions GroupMachine::SetTimeout(absl::Duration timeout, uint64_t stamp, absl::Time now) {
  v1::Orders orders = state_.orders();
  orders.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
  return Order(std::move(orders), stamp, now);
}

Actions GroupMachine::Order(v1::Orders orders, uint64_t stamp, absl::Time now) {
  orders.set_stamp(std::max(orders.stamp() + 1, stamp));
  state_.TakeOrders(orders);
  state_.Announce();
  return React({state_, now});
}

Actions GroupMachine::React(Turn turn, bool tick) {
  do {
    if (settled_ != state_.changes()) UpdateMembership(turn);
    Publish(turn);
    for (auto& [rank, meeting] : meetings_) meeting.Advance(turn, gossip_, tick);
    tick = false;
  } while (settled_ != state_.changes());
  // A worker goes on only once its board and the checkpoint are up to date.
  std::erase_if(meetings_, [&](const auto& entry) {
    const auto& [rank, meeting] = entry;
    if (!meeting.outcome()) return false;
    if (meeting.outcome()->ok()) watchdog_.Restart(rank, turn.now);
    turn.actions.emplace_back(action::Finish{rank, *meeting.outcome()});
    return true;
  });
  gossip_.Flush(turn);
  return std::move(turn.actions);
}

void GroupMachine::UpdateMembership(Turn& turn) {
  if (IsDeserted(state_)) state_.End();
  for (const int rank : state_.orders().barred()) {
    if (state_.gone(rank) || state_.excluded(rank)) continue;
    Accuse(turn,
           MakeFinding(Revocation::For(Cause::kMasked, rank, rank), "the operator has masked it"));
  }
  for (const auto& [rank, finding] : state_.findings()) {
    if (state_.masks() && state_.silent(rank)) state_.WriteOff(rank);
  }
  for (const int rank : state_.own_ranks()) {
    if (state_.stage(rank) > v1::STAGE_RUNNING) continue;
    if (state_.superseded()) {
      state_.SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_NODE_LOST,
                       "is masked: another daemon has taken the place of its own");
    } else if (const v1::Finding* accusation = state_.accusation(rank)) {
      state_.SetAbsent(rank, v1::STAGE_OUT, v1::ABSENCE_ACCUSED,
                       "is masked: " + ExplainFinding(state_, *accusation));
    }
  }
  state_.NoteSetbacks(turn.now);
  if (state_.ended()) return;
  if (const std::optional<v1::Epoch> next = DueEpoch(state_)) state_.Enter(*next);
}

void GroupMachine::Publish(Turn& turn) {
  const bool changed = std::exchange(settled_, state_.changes()) != state_.changes();
  // Abort a masked rank before any other rank's board says to go on without it.
  if (changed) boards_.Expel(turn);
  if (changed) NoteMasks(turn);
  // Save first: a successor must know of any epoch or lost rank that a board or a peer knows of.
  if (state_.TakeUnsaved()) turn.actions.emplace_back(action::Save{MakeCheckpoint(state_)});
  if (changed) boards_.Update(turn);
}

void GroupMachine::NoteMasks(Turn& turn) {
  for (int rank = 0; rank < state_.ranks(); ++rank) {
    const bool masked = state_.masked(rank);
    // Skip a newcomer: its rank was lost before it came, or never had a worker.
    if (masked && !noted_[rank] && !state_.rank(rank).newcomer()) {
      // Ranks leave at the normal end of every group, so leaving must raise no alert.
      const bool fault = state_.rank(rank).absence() != v1::ABSENCE_LEFT;
      if (fault) state_.events().set_masks(state_.events().masks() + 1);
      turn.actions.emplace_back(
          action::Log{fault ? LogLevel::kWarning : LogLevel::kInfo,
                      absl::StrFormat("group %s goes on without %s: %s", Quoted(state_.name()),
                                      state_.Name(rank), ExplainAbsence(state_, rank)),
                      "masked", rank});
    }
    noted_[rank] = masked || (noted_[rank] && state_.stage(rank) != v1::STAGE_RUNNING);
  }
}

}  // namespace expertd
