#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "client/engine_route.h"
#include "client/failure_inbox.h"
#include "client/fusion.h"
#include "client/lane.h"
#include "client/lifeline.h"
#include "client/memory.h"
#include "client/precedents.h"
#include "client/regions.h"
#include "client/session.h"
#include "client/watcher.h"

namespace expertd::client {

/// One rank of a group, in its worker: what an expertd_group is. The public header has each call's
/// contract. Any thread may call any method while it holds a GroupTable::Use.
class Member {
 public:
  static absl::StatusOr<std::unique_ptr<Member>> Join(const Settings& settings,
                                                      std::shared_ptr<Streams> streams);
  /// Waits for the device, unmaps the windows, and only then tells the daemon.
  static absl::Status Leave(std::unique_ptr<Member> member);
  /// Ends every wait of this rank, for a peer or for the daemon, now and from now on.
  void Interrupt();
  /// Interrupts, and tells the daemon at once. The windows stay mapped.
  absl::Status Cancel();

  expertd_group_info info() const;

  absl::StatusOr<void*> Allocate(uint64_t bytes);
  absl::Status Free(void* buffer);

  /// Registers by `fd` if there is one, and else by CUDA IPC handle.
  absl::Status Register(void* buffer, uint64_t bytes, std::optional<int> fd)
      ABSL_LOCKS_EXCLUDED(registration_);
  absl::Status Unregister(void* buffer) ABSL_LOCKS_EXCLUDED(registration_);

  /// Takes a command whose buffers are addresses. By doorbell it makes no RPC, system call or
  /// allocation unless it refuses, or the engine has yet to see a buffer.
  absl::Status Submit(const Command& command, const expertd_launch& launch,
                      const RowSignals& signals);
  absl::StatusOr<RowSignals> SignalsOf(const expertd_combine_args& args) const;
  absl::Status Tally(const expertd_tally_args& args);
  /// `lane` may be kAllLanes.
  absl::Status Quiet(Stream stream, int lane);
  absl::Status Check(int lane);
  /// The part of Check() that reports the failure of an operation.
  absl::Status TakeFailure(int lane);

  absl::Status Reset(int64_t wait_ms, std::span<const int32_t> wanted);
  absl::Status Mask(int rank) { return session_->Mask(rank); }
  int Waiting() const;

  const View& view() const { return memory_.view(); }
  /// The host's address of view().board.
  Board& board() const { return memory_.board(); }
  Streams& streams() const { return *streams_; }
  absl::StatusOr<std::shared_ptr<StreamOrder>> NewOrder() { return StreamOrder::Create(streams_); }
  std::array<Lane, kLanes>& lanes() { return lanes_; }
  Watcher& watcher() { return watcher_; }
  std::optional<FailureInbox::Waiting> OldestFailure() { return failures_.Oldest(); }

 private:
  Member(const expertd_join_options& options, std::unique_ptr<Backend> backend,
         std::unique_ptr<Session> session, GroupMemory memory, Fd board);

  /// The rest of Submit(), for a command that has passed CheckCommand().
  absl::Status Queue(Command command, const expertd_launch& launch);
  /// The same for a combine that CanSendAsSignalled(). It splits a fused call.
  absl::Status SendAsSignalled(Command command, expertd_launch launch, const RowSignals& signals);
  /// Why this rank can run nothing more, and the error that says so.
  Abort AbortOfRank() const;
  absl::Status StatusOf(Abort abort) const;
  /// Maps the windows that the node has gained, as far as this worker needs them.
  absl::Status UpdateWindows();
  /// Fails with the remedy if the worker needs its peers' windows and does not map them.
  absl::Status CheckPeerAccess() const;
  int SmsOf(const expertd_launch& launch) const {
    return launch.sms == 0 ? terms_.sms : launch.sms;
  }

  std::shared_ptr<Streams> streams_;
  std::array<Lane, kLanes> lanes_;
  Watcher watcher_;
  const std::string group_;
  std::unique_ptr<Session> session_;
  const Terms terms_;
  const std::unique_ptr<Backend> backend_;
  const int max_sms_;
  const bool by_doorbell_;
  GroupMemory memory_;
  const std::string placement_reason_;
  /// Whether the worker's kernels must reach its peers' windows. Once a call has relied on them,
  /// this stays true, because a graph may have captured the call.
  std::atomic<bool> needs_peers_ = true;
  /// Whether the rank has joined as a standby, and has not yet called Reset() to be admitted.
  bool stands_by_;
  LifelineKeeper lifeline_;
  FailureInbox failures_;
  RegionMap regions_;
  /// Absent where the worker runs its own commands.
  std::optional<EngineRoute> route_;
  std::array<Fusion, kLanes> fusions_;
  Precedents precedents_;
  /// Makes the engine's regions and `regions_` change together. Operations never take it.
  absl::Mutex registration_;
};

}  // namespace expertd::client
