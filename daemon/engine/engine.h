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
  /// Aborts the rank's waits, then waits for all kernels to end.
  ~Engine();

  /// Needs the device's windows to be mapped.
  absl::Status Start();

  /// Replies at once or from another thread. Only one thread may call it.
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
  /// Handles a request that changes the regions or the epoch. Runs on `changes_`.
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
  /// Maps memory as `region`, which must be free. Commands may run meanwhile.
  absl::Status Open(uint32_t region, const v1::IpcHandle& ipc, std::span<const Fd> fds,
                    uint64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Closes the retired mappings once queued commands have ended and this process has no kernel on
  /// the device, since the driver waits for all kernels. Returns false if `patience` runs out.
  bool CloseRetired(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Pauses both lanes between jobs and returns change(), or false if they do not pause in time.
  bool BetweenJobs(absl::Duration patience, absl::FunctionRef<bool()> change);
  absl::Status StartServer() ABSL_LOCKS_EXCLUDED(mutex_);
  /// Ends the engine unless `status` is OK, as a device error leaves its context unusable. Returns
  /// the error to give the worker.
  absl::Status EndOnError(const absl::Status& status);

  const Device& device_;
  /// Only the thread of `changes_` uses it.
  Network& network_;
  Link& link_;
  std::atomic<bool> broken_ = false;

  /// Also held from checking a job until it is queued, so that every job that uses a region is in a
  /// queue by the time the region is removed.
  absl::Mutex mutex_;
  RegionTable table_ ABSL_GUARDED_BY(mutex_);
  /// From `connect` to `quiesce`.
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  /// Each registered region's descriptor, kept for a new supervisor. Only `changes_` uses it.
  std::map<uint32_t, Fd> region_files_;

  // Destroyed from the bottom up: changes need the lanes, whose commands need the server.
  std::unique_ptr<Server> server_;
  std::array<Lane, kLanes> lanes_;
  WorkQueue changes_;
};

}  // namespace expertd
