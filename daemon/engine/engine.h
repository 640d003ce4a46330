#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/common/link.h"
#include "daemon/engine/device.h"
#include "daemon/engine/job.h"
#include "daemon/engine/network.h"
#include "daemon/engine/region_table.h"
#include "daemon/engine/work_queue.h"

namespace expertd {

/// Serves a rank's requests. Commands run on one thread for each lane, and changes of the region
/// table or the epoch on a third, so that the thread which reads the link never waits for the
/// device.
class Engine {
 public:
  Engine(const Device& device, Network& network, Link& link)
      : device_(device), network_(network), link_(link) {}
  /// Aborts the rank's waits, then lets all kernels end.
  ~Engine();

  /// Needs the device's windows to be mapped.
  absl::Status Start();

  /// Replies now or later. One thread calls it.
  void Handle(wire::Request& request, std::vector<Fd> fds);
  /// Whether the device has failed.
  bool broken() const { return broken_; }

 private:
  struct Lane {
    std::shared_ptr<void> stream;
    std::atomic<int> jobs = 0;
    std::atomic<uint64_t> write_bytes = 0;
    WorkQueue queue;
  };

  absl::Status Launch(uint64_t id, v1::LaunchRequest& request) ABSL_LOCKS_EXCLUDED(mutex_);
  void Quiet(uint64_t id);
  /// Answers a request that takes its turn on `changes_`.
  void Change(const wire::Request& request, std::vector<Fd>& fds);
  absl::Status Prepare(const v1::Epoch& epoch, wire::Reply& reply);
  absl::Status Connect(const wire::Connect& request, wire::Reply& reply)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Quiesce() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Register(const wire::Region& request, std::vector<Fd>& fds, wire::Reply& reply)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Unregister(uint32_t region) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Share(const v1::ShareRequest& request, std::span<const Fd> fds)
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Unshare(const v1::UnshareRequest& request, wire::Reply& reply)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// Opens memory as a free region, beside any commands that run.
  absl::Status Open(uint32_t region, const v1::IpcHandle& ipc, std::span<const Fd> fds,
                    uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Closes what the table has retired, once queued commands have ended and no kernel of this
  /// process is on the device: the driver waits for all of them. Returns false if it has lost
  /// patience first.
  bool CloseRetired(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Runs `change` between the jobs of both lanes, if it can within `patience`, and returns what
  /// that does.
  bool BetweenJobs(absl::Duration patience, absl::FunctionRef<bool()> change);
  absl::Status StartServer() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends the engine unless `status` is OK, as a device's error leaves its context unusable.
  /// Returns what to tell the worker.
  absl::Status EndOnError(const absl::Status& status);

  const Device& device_;
  /// Only `changes_` uses it.
  Network& network_;
  Link& link_;
  std::atomic<bool> broken_ = false;

  /// Also held from the check of a job until it is queued, so that a region which is removed has
  /// all its jobs in the queues.
  absl::Mutex mutex_;
  RegionTable table_ ABSL_GUARDED_BY(mutex_);
  /// From `connect` to `quiesce`.
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  /// By region, for a new supervisor. Only `changes_` uses it.
  std::map<uint32_t, Fd> region_files_;

  // Destroyed from the bottom up: changes need the lanes, whose commands need the server.
  std::unique_ptr<Server> server_;
  std::array<Lane, kLanes> lanes_;
  WorkQueue changes_;
};

}  // namespace expertd
