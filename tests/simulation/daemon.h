#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "daemon/supervisor/machines/group_machine.h"
#include "tests/simulation/kernels.h"

namespace expertd::simulation {

/// A site's supervisor. It has the real GroupMachine, and stands in for daemon/supervisor/group/.
class Daemon {
 public:
  struct Surroundings {
    World& world;
    Network& network;
    Kernels& kernels;
    Audit& audit;
    std::deque<Daemon>& daemons;
  };

  /// Founds its part of the group.
  Daemon(Surroundings around, int site, const v1::Table& table);

  /// Null while it is down, or has no part in the group.
  const GroupState* state() const { return machine_ ? &machine_->state() : nullptr; }
  bool answers() const { return up_ && paused_until_ <= world_.now(); }
  /// Whether it has the group, or a successor would.
  bool keeps_group() const { return state() != nullptr ? !state()->ended() : file_.has_value(); }
  int64_t calls() const { return calls_; }

  /// Workers' calls, which do nothing unless the daemon can take them.
  void Join(int rank);
  void Reset(int rank, absl::Duration wait);
  /// Lets the machine handle an event, unless this supervisor ends first.
  void Handle(const std::function<Actions(GroupMachine&)>& event);

  void EndWorker(int rank, bool orderly);
  void KillEngine(int rank);
  /// The supervisor dies after `actions` more, and another starts after `downtime`.
  void Crash(int actions, absl::Duration downtime);
  void Pause(absl::Duration duration);
  /// All its processes vanish, and a node with nothing of the group takes its address later.
  void LoseNode(absl::Duration downtime);

 private:
  struct CheckpointFile {
    v1::Table table;
    v1::Report checkpoint;
  };
  struct Trade;

  void Start(v1::Table table);
  void Stop();
  void Restart();
  void Tick();
  void ClaimSite();
  void Vacate(int rank, v1::Absence absence);
  /// Runs `event` later, unless this supervisor has ended by then.
  void After(absl::Duration delay, std::function<void()> event);

  void Observe();
  void Perform(Actions actions);
  void Perform(action::Board& order);
  void Perform(action::Save& save);
  void Perform(action::Call& call);
  void Perform(action::Notify&) {}
  void Perform(action::Task& task);
  void Perform(action::Finish& finish);
  void Perform(action::Log& line);

  absl::StatusOr<std::string> RunTask(const action::Task& task);
  void Receive(const std::shared_ptr<Trade>& trade);
  void Answer(const std::shared_ptr<Trade>& trade, absl::StatusOr<v1::Report> answer);
  void TimeOut(const std::shared_ptr<Trade>& trade);
  /// Adds a change of epoch to the history.
  void NoteEpoch();

  const Surroundings around_;
  World& world_;
  const int site_;
  std::vector<int> ranks_;
  std::optional<GroupMachine> machine_;
  std::optional<CheckpointFile> file_;
  /// Counts the machines that it has had, so that an earlier one's events are dropped.
  uint64_t run_ = 0;
  /// Counts its supervisors, each of which has an id of its own.
  int restarts_ = 0;
  bool up_ = true;
  bool node_lost_ = false;
  absl::Time paused_until_ = absl::InfinitePast();
  absl::Time down_until_ = absl::InfinitePast();
  /// The actions that it has left before a crash, and the time that it will then be down.
  std::optional<std::pair<int, absl::Duration>> doom_;
  /// When its last call has left it.
  absl::Time sent_at_;
  int64_t calls_ = 0;
  uint64_t noted_epoch_ = 0;
};

}  // namespace expertd::simulation
