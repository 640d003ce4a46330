#pragma once

#include <map>
#include <span>
#include <string>

#include "daemon/supervisor/machines/board_writer.h"
#include "daemon/supervisor/machines/gossip.h"
#include "daemon/supervisor/machines/meeting.h"
#include "daemon/supervisor/machines/watchdog.h"

namespace expertd {

/// One daemon's part in a group, as a deterministic function of events and their times. It passes
/// each event to the machine that handles it, then runs all machines until the state settles. It is
/// not thread-safe.
///
/// Its owner gives it a sample of each board before an event, and carries out the actions after it.
class GroupMachine {
 public:
  GroupMachine(v1::Table table, int site, absl::Time now);

  const GroupState& state() const { return state_; }

  // This site's workers.

  /// `workers` maps ranks to pids. They are `newcomers` unless they are the group's founders.
  Actions Attach(const std::map<int, int>& workers, bool newcomers, absl::Time now);
  /// Resumes from an earlier supervisor's checkpoint. `adopted` are the ranks whose engines live.
  Actions Restore(const v1::Report& checkpoint, const v1::GroupEvents& events,
                  std::span<const int> adopted, const std::string& address, absl::Time now);
  /// Warns peers that they are about to lose their links to the rank.
  Actions Close(int rank, absl::Time now);
  /// `reason` continues "rank 2 ...".
  Actions Vacate(int rank, v1::Absence absence, const std::string& reason, absl::Time now);
  Actions LoseEngine(int rank, absl::Time now);
  void CountEngineRestart();

  // Joins and resets.

  /// Ends in an action::Finish, unless the rank is vacated first.
  Actions Meet(int rank, const Meeting::Terms& terms, absl::Time now);
  Actions OnTaskDone(int rank, absl::StatusOr<std::string> endpoint_address, absl::Time now);
  /// Ends a meeting whose caller has gone. No task may be under way.
  Actions Withdraw(int rank, const absl::Status& status, absl::Time now);

  // Boards and links.

  void Observe(int rank, const BoardSample& sample, absl::Time now);
  void OnLinkError(LinkError error, absl::Time now);
  Actions Tick(absl::Time now);
  /// How long after a Tick() the next is due.
  absl::Duration tick_interval() const;

  // Other sites.

  Actions OnReport(const v1::Report& report, absl::Time now);
  /// The reply to a peer's report. Call it once OnReport()'s actions have taken effect.
  v1::Report Answer(const v1::Report& report);
  Actions OnAnswer(const action::Call::Ticket& ticket, const absl::StatusOr<v1::Report>& answer,
                   absl::Time now);
  Actions Ask(int site, absl::Duration interval, absl::Time now);
  /// Asks each site for a report newer than `start`. `unheard` says whether any is outstanding.
  Actions AskAll(absl::Time start, bool& unheard, absl::Time now);
  bool HasSpread(uint64_t revision) const { return gossip_.HasSpread(state_, revision); }
  /// Gives a site that JudgeClaim() finds free to another daemon. Here and below, `stamp` only
  /// breaks ties between daemons that act at once, so a wall clock serves.
  Actions Cede(int site, v1::Site successor, uint64_t stamp, absl::Time now);

  // Operators and workers.

  /// Masks a rank until a reset, as the rank `by` asks.
  Actions Mask(int rank, int by, absl::Time now);
  /// Sets or lifts the operator's mask, which also keeps the rank out of resets.
  Actions Bar(int rank, bool barred, uint64_t stamp, absl::Time now);
  Actions SetTimeout(absl::Duration timeout, uint64_t stamp, absl::Time now);

 private:
  Actions Order(v1::Orders orders, uint64_t stamp, absl::Time now);
  Actions React(Turn turn, bool tick = false);
  void UpdateMembership(Turn& turn);
  void Publish(Turn& turn);
  void NoteMasks(Turn& turn);

  GroupState state_;
  Gossip gossip_;
  Watchdog watchdog_;
  BoardWriter boards_;
  std::map<int, Meeting> meetings_;
  /// The value of state_.changes() when the machines last reacted to it.
  uint64_t settled_ = 0;
  /// The ranks whose mask has been logged, until they run again.
  RankSet noted_;
  bool busy_ = false;
};

}  // namespace expertd
