#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/common/board_page.h"
#include "daemon/common/settings.h"
#include "daemon/supervisor/callers/connection.h"
#include "daemon/supervisor/callers/fd_tokens.h"
#include "daemon/supervisor/engines/checkpoint.h"
#include "daemon/supervisor/engines/engine_handle.h"
#include "daemon/supervisor/engines/rank_memory.h"
#include "daemon/supervisor/joining/join_plan.h"
#include "expertd/v1/admin.pb.h"

namespace expertd {

class Member;

/// What members need of the supervisor to run their engines.
struct EngineHost {
  const Settings& settings;
  Children& children;
  const AdoptionSockets& adoption_sockets;
  /// Where other nodes reach this one.
  std::string address;
  /// Called with no lock held when an engine process ends. `how` is as in "was killed by signal 9".
  std::function<void(Member& member, pid_t engine, const std::string& how)> on_exit;
};

/// The windows of a node, in order of rank.
struct NodeWindows {
  /// 0 for a rank that has none.
  std::vector<uint64_t> ids;
  /// One descriptor for each nonzero id.
  SharedFds files;
};

/// What an engine maps and holds of its group.
struct NodeFiles {
  int checkpoint_file;
  NodeWindows windows;
};

/// One worker's session on one rank: who the worker is, its board, and the terms of its join. An
/// EngineHandle has its engine's processes, and a RankMemory its buffers. It knows nothing of the
/// group's other members. Any thread may call any method, whether or not an engine runs.
class Member : public std::enable_shared_from_this<Member> {
 public:
  /// A member of an earlier supervisor's, and what its engine holds of its group.
  struct Adopted {
    std::shared_ptr<Member> member;
    CheckpointFile group_file;
    NodeWindows windows;
    int first_local_rank;
  };

  /// Starts no process, and does not block.
  static absl::StatusOr<std::shared_ptr<Member>> Create(
      JoinPlan plan, std::shared_ptr<const Connection> connection, const EngineHost& host);
  /// Takes over the engine behind an adoption socket. An engine with no session is told to end.
  static absl::StatusOr<Adopted> Adopt(AdoptionSockets::AdoptionSocket adoption_socket,
                                       const EngineHost& host);

  // The steps of a join, in order. daemon/common/engine.proto says what each asks of the engine.

  /// Starts the engine's process, and waits until the engine has opened its device.
  absl::StatusOr<wire::Opened> Open() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Returns the new window's descriptor, if `terms` ask the engine to create one.
  absl::StatusOr<Fd> Settle(const wire::Settle& terms) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Map(const NodeFiles& files);
  /// Returns the rank's endpoint address.
  absl::StatusOr<std::string> Prepare(const v1::Epoch& epoch, absl::Duration limit);
  absl::Status Connect(std::vector<std::string> endpoint_addresses, absl::Duration limit)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Fills in the parts of the response that depend only on this member.
  absl::Status Enter(const NodeWindows& windows, v1::JoinResponse& response)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Returns a token for which the fd socket gives the windows and the board.
  absl::StatusOr<std::string> Offer(const NodeWindows& windows);

  /// Ends the engine's epoch.
  absl::Status Quiesce(absl::Duration limit);
  /// If the engine has ended, starts another on the same window and regions.
  absl::StatusOr<bool> Revive(const NodeFiles& files) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Sets the words with which errors describe each rank, such as "pid 811".
  void Introduce(std::vector<std::string> ranks) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Cancels the rank's operations permanently. `by_worker` is whether the worker asked to leave.
  void Cancel(bool by_worker) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Tells the engine of a cancelled member to end, without waiting.
  void Dismiss() { engine_.Dismiss(); }
  /// EngineHost::on_exit calls this once it has handled the exit.
  void MarkEngineExited() { engine_.MarkExited(); }
  void AwaitEngineExit() const { engine_.AwaitExit(); }
  /// Also true if Open() could start no process, or the member was cancelled before it did.
  bool engine_exited() const { return engine_.exited(); }
  /// 0 until a process has started.
  pid_t engine_pid() const { return engine_.pid(); }
  std::vector<wire::LinkError> TakeLinkErrors() { return engine_.TakeLinkErrors(); }

  /// Also true if there is no way to tell.
  bool WorkerLives() const;
  /// True only if the death is certain. The watchdog asks at each tick, since a forked child can
  /// keep a dead worker's connection open.
  bool WorkerHasDied();
  /// Whether the membership has ended, or is about to because the worker or its connection is gone.
  bool Departing() const;
  /// Whether neither the worker nor the engine of a cancelled member can write to a window.
  bool CannotWriteWindows() const;

  /// Returns an offset in the heap.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes) { return memory_.Allocate(bytes); }
  absl::Status Free(const v1::BufferRef& buffer);
  absl::Status Share(const v1::ShareRequest& request);
  /// Returns UnshareResponse.closed.
  absl::StatusOr<bool> Unshare(const v1::UnshareRequest& request);
  /// Returns the new region.
  absl::StatusOr<uint32_t> Register(const v1::RegisterRequest& request);
  absl::Status Unregister(uint32_t region);

  /// Returns the bytes of the reads, and leaves any failure on the board.
  absl::StatusOr<wire::Reply> Launch(const v1::LaunchRequest& request);
  absl::Status Quiet();
  /// The first failure on the board since the supervisor or the worker last took one.
  std::optional<v1::Failure> TakeFailure();

  /// Adds to `status` what only the rank's own daemon knows.
  void Describe(v1::RankStatus& status) const ABSL_LOCKS_EXCLUDED(mutex_);
  /// As in `rank 2 of group "decode"`.
  const std::string& name() const { return name_; }

  /// The plan before the table is known, made as if the group lay on one node.
  const JoinPlan& plan() const { return plan_; }
  int rank() const { return plan_.rank(); }
  const std::string& session() const { return session_; }
  const Connection& connection() const { return *connection_; }
  bool cancelled() const { return cancelled_; }
  const BoardPage& page() const { return page_; }
  FdTokens& fd_tokens() { return fd_tokens_; }

 private:
  struct Parts;

  Member(Parts parts, const EngineHost& host);

  bool HoldsLifeline() const;

  Children::OnExit ExitHandler();
  wire::SavedMember terms() const ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status OpenDevice(EngineClient& client, Fd adoption_socket) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Returns the plan that follows from the group's terms.
  absl::StatusOr<JoinPlan> TakeTerms(const wire::Settle& terms) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status CloseRegion(uint32_t number);
  v1::Failure ToMessage(const Failure& failure) const ABSL_LOCKS_EXCLUDED(mutex_);

  const EngineHost& host_;
  const JoinPlan plan_;
  const std::string name_;
  const std::string session_;
  const std::shared_ptr<const Connection> connection_;
  const bool adopted_;
  /// A pidfd, unless the worker is in another PID namespace.
  const Fd worker_;
  const std::shared_ptr<const Fd> board_file_;
  const BoardPage page_;
  FdTokens fd_tokens_;
  std::atomic<bool> cancelled_ = false;
  /// Whether the worker may have the windows mapped.
  std::atomic<bool> maps_ = false;
  /// Whether the worker left of its own accord. If so, it has unmapped the windows once it has
  /// released its lifeline, a lock on the board's file.
  std::atomic<bool> left_ = false;
  std::atomic<bool> held_lifeline_ = false;

  const std::unique_ptr<Checkpoint> checkpoint_;
  RankMemory memory_;
  EngineHandle engine_;

  mutable absl::Mutex mutex_;
  /// The checkpoint's contents, other than the buffers and the regions.
  wire::SavedMember terms_ ABSL_GUARDED_BY(mutex_);
  JoinPlan settled_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> ranks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
