#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/peer/peers.h"
#include "daemon/supervisor/engines/member.h"
#include "daemon/supervisor/machines/board_watch.h"
#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// This daemon's part in a group that has a table: its members and their windows. It keeps their
/// boards in line with the GroupState. It is thread-safe, and never waits for an engine or a peer
/// with its lock held.
class Group : public std::enable_shared_from_this<Group> {
 public:
  /// `peers` may be null if the table has one site.
  Group(v1::Table table, int site, Peers* peers, Ledger ledger);

  const std::string& id() const { return id_; }
  bool spans() const { return spans_; }

  // group_seats.cc: members come and go.

  /// Seats those that have claimed this site's ranks, and returns whom it has seated.
  std::vector<int> Found(const std::map<int, std::shared_ptr<Member>>& claimants)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Goes on where an earlier supervisor has stopped.
  void Restore(const wire::SavedGroup& saved, std::vector<Member::Adopted> adopted)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// OK if the worker may replace another now. UNAVAILABLE, with what it waits for, if it may
  /// later, or if the group may end and leave it its name.
  absl::Status CheckNewcomer(const JoinPlan& plan, pid_t pid) const ABSL_LOCKS_EXCLUDED(mutex_);
  void SeatNewcomer(const std::shared_ptr<Member>& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// The same for a worker of a daemon that has no part in the group, which then takes that of a
  /// lost or deserted site. The claim came at `since`.
  absl::StatusOr<v1::Table> CedeSite(const JoinPlan& plan, const v1::Enrolment& claim,
                                     absl::Time since) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Seats(const Member& member) const ABSL_LOCKS_EXCLUDED(mutex_);
  /// Lets what a cancelled member has sent arrive, tells its peers, and dismisses its engine. It
  /// waits only if the group spans nodes.
  void Retire(Member& member, bool orderly, const std::string& reason) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Tells the member's peers that its engine has ended. Returns whether to start another at once.
  bool LoseEngine(const Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Revive(Member& member) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Whether it has no worker anywhere, and holds no engine's memory here.
  bool Finished() const ABSL_LOCKS_EXCLUDED(mutex_);

  // group_meeting.cc: the way into an epoch.

  /// The rest of the join of a member that is seated. ABORTED if it has waited to replace another
  /// in a group that has ended meanwhile.
  absl::StatusOr<v1::JoinResponse> Enter(Member& member, const std::string& device,
                                         absl::Time deadline, IsCancelled is_cancelled)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::StatusOr<v1::ResetResponse> Reset(Member& member, absl::Duration wait,
                                          IsCancelled is_cancelled) ABSL_LOCKS_EXCLUDED(mutex_);

  // group_watch.cc: the watchdog.

  /// Reads the boards, judges, and talks to peers. Returns whether to do so again soon.
  bool Tick() ABSL_LOCKS_EXCLUDED(mutex_);

  // group_reports.cc: the trade of reports.

  v1::Report Exchange(const v1::Report& report) ABSL_LOCKS_EXCLUDED(mutex_);

  // group_orders.cc: what operators and workers ask.

  absl::Status Mask(int rank, int by, const std::string& why, bool bar) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Unmask(int rank) ABSL_LOCKS_EXCLUDED(mutex_);
  void SetTimeout(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mutex_);
  v1::GroupStatus Describe() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Asks all sites first.
  v1::WhyResponse Why() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  /// A daemon that leaves a call unanswered for this long is silent.
  static constexpr absl::Duration kSilence = absl::Seconds(1);
  /// How long a call waits for other sites to hear of what it has done.
  static constexpr absl::Duration kNoticeLimit = absl::Seconds(2);

  /// One of this site's ranks.
  struct Seat {
    /// The last, who may have left.
    std::shared_ptr<Member> member;
    std::shared_ptr<const Fd> window;
    std::string device;
    /// The epoch for which the member's board has been cleared, and the ranks that it has as gone.
    uint64_t epoch = 0;
    std::vector<bool> told_gone;
    uint64_t orders_stamp = 0;
    BoardWatch watch;
    absl::Time engine_looked_at = absl::InfinitePast();
    /// Whether a Join or a Reset has the member.
    bool busy = false;
  };

  /// The calls to one other site.
  struct Line {
    std::optional<absl::Time> busy_since;
    absl::Time last_call = absl::InfinitePast();
    /// The last revision that it has taken.
    uint64_t acknowledged = 0;
  };

  struct LinkError {
    int rank;
    int peer;
    uint64_t epoch;
    std::string message;
    absl::Time reported;
  };

  /// A Join or a Reset, on its way into an epoch.
  struct Errand {
    Member& member;
    const char* call;
    absl::Duration timeout;
    absl::Time deadline;
    /// Until when it waits for masked ranks.
    absl::Time patient_until;
    IsCancelled is_cancelled;
    bool has_masked = false;
    int failed_connections = 0;
    int failed_meetings = 0;
  };

  void Accuse(const v1::Finding& finding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Draws all the consequences of a change of the state.
  void React() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PutOutAccused() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TellThoseOut() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteMasks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Save() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateBoards() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateBoard(int rank, Seat& seat) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitChange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Seat* SeatOf(const Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Take(const std::shared_ptr<Member>& member, bool newcomer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckTerms(const JoinPlan& plan) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// The answer to a claim that cannot be met now, for the reason `obstacle` if there is one.
  absl::Status Refusal(int rank, const std::string& claimant, const absl::Status& obstacle) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// The windows are null where they do not exist yet.
  NodeFiles FilesOf(int rank) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::StatusOr<NodeFiles> Furnish(const Errand& errand, const std::string& device)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Waits for an epoch and meets in it, again and again until that succeeds or time is up.
  absl::Status Rejoin(Errand& errand) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AwaitCall(Errand& errand) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Meet(Errand& errand) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Brings the member to `stage` of `epoch`, and waits for all who take part.
  absl::Status Reach(Errand& errand, uint64_t epoch, v1::Stage stage)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckWanted(const Errand& errand) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Gives up on `late` ranks, by masking them if the policy and their number allow it.
  absl::Status Overdue(Errand& errand, const std::vector<int>& late, const char* what)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  template <class Response>
  void FillRoster(Member& member, Response& response) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Introduce(Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Sample(absl::Time now, bool engines_too) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool WatchRank(int rank, Seat& seat, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WatchWait(int rank, int lane, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WatchLinks(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Acts on a finding of this site's own.
  void Conclude(const v1::Finding& finding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void WatchSites(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Trades reports with a site, unless a call to it is under way or has begun within `interval`.
  void Call(int site, absl::Duration interval) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnAnswer(int site, const std::string& daemon, uint64_t revision,
                const absl::StatusOr<v1::Report>& answer) ABSL_LOCKS_EXCLUDED(mutex_);

  v1::GroupStatus DescribeLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string id_;
  const bool spans_;
  Peers* const peers_;
  const Ledger ledger_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  GroupState state_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Seat> seats_ ABSL_GUARDED_BY(mutex_);
  std::vector<Line> lines_ ABSL_GUARDED_BY(mutex_);
  uint64_t saved_revision_ ABSL_GUARDED_BY(mutex_) = 0;
  /// Once set, it stays.
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  /// By rank: whether it was masked when last looked at.
  std::vector<bool> masked_ ABSL_GUARDED_BY(mutex_);
  std::vector<LinkError> link_errors_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> complaints_since_ ABSL_GUARDED_BY(mutex_);
  /// By rank: until when it counts as slow.
  std::map<int, absl::Time> slow_until_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_notice_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
