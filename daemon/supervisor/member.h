#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "daemon/board_page.h"
#include "daemon/supervisor/children.h"
#include "daemon/supervisor/connections.h"
#include "daemon/supervisor/engine_client.h"
#include "daemon/supervisor/fd_tokens.h"
#include "daemon/supervisor/heap.h"
#include "daemon/supervisor/join_plan.h"
#include "expertd/v1/admin.pb.h"

namespace expertd {

/// What the ranks of a complete group know of one another, in order of rank.
struct Roster {
  SharedFds windows;
  std::vector<int> worker_pids;
};

/// One worker's hold on one rank: its board, its engine and its memory. It knows nothing of its
/// group, and is thread-safe.
class Member {
 public:
  /// Starts the engine's process, and does not wait for it.
  static absl::StatusOr<std::shared_ptr<Member>> Create(
      JoinPlan plan, std::shared_ptr<const Connection> connection, Children& children,
      Children::OnExit on_engine_exit);

  /// Has the engine open the device, and returns the window that it has created.
  absl::StatusOr<Fd> OpenWindow() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Has the engine map the group, after which it takes commands.
  absl::StatusOr<v1::JoinResponse> Enter(const Roster& roster) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Cancels the rank's operations and tells its engine to end, without waiting.
  void Dismiss();
  /// Called once, when the engine's process is gone.
  void OnEngineExit();
  void AwaitEngineExit() const { engine_exited_.WaitForNotification(); }
  bool engine_exited() const { return engine_exited_.HasBeenNotified(); }

  /// Returns an offset in the heap.
  absl::StatusOr<uint64_t> Allocate(uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Free(const v1::BufferRef& buffer) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Returns the new region.
  absl::StatusOr<uint32_t> Register(const v1::RegisterRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Unregister(uint32_t region) ABSL_LOCKS_EXCLUDED(mutex_);

  /// Returns the bytes of the reads, and leaves any failure on the board.
  absl::StatusOr<wire::Reply> Launch(const v1::LaunchRequest& request);
  absl::Status Quiet();
  /// The first failure since the last report, to this process or to the worker.
  std::optional<v1::Failure> TakeFailure();

  /// All but the state, which is for its group to say.
  v1::RankStatus Describe() const ABSL_LOCKS_EXCLUDED(mutex_);
  /// As in `rank 2 of group "decode"`.
  const std::string& name() const { return name_; }

  const JoinPlan& plan() const { return plan_; }
  const std::string& session() const { return session_; }
  const Connection& connection() const { return *connection_; }
  pid_t engine_pid() const { return engine_pid_; }
  const BoardPage& page() const { return page_; }
  FdTokens& fd_tokens() { return fd_tokens_; }

 private:
  struct Parts;

  Member(Parts parts, Children& children);

  v1::Failure ToMessage(const Failure& failure) const ABSL_LOCKS_EXCLUDED(mutex_);

  const JoinPlan plan_;
  const std::string name_;
  const std::string session_;
  const std::shared_ptr<const Connection> connection_;
  const std::shared_ptr<const Fd> board_file_;
  const BoardPage page_;
  Children& children_;
  const pid_t engine_pid_;
  EngineClient engine_;
  absl::Notification engine_exited_;
  FdTokens fd_tokens_;

  mutable absl::Mutex mutex_;
  wire::Opened device_ ABSL_GUARDED_BY(mutex_);
  std::vector<int> worker_pids_ ABSL_GUARDED_BY(mutex_);
  Heap heap_ ABSL_GUARDED_BY(mutex_);
  /// Sizes by region.
  std::map<uint32_t, uint64_t> registered_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
