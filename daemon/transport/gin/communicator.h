// An NCCL communicator with one registered window and a device communicator.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "daemon/transport/gin/library.h"
#include "kernels/cuda/gin_port.cuh"
#include "kernels/host/backend.h"

namespace expertd::gin {

/// Any NCCL call can block for ever when a peer dies, so all run on a thread of their own, which is
/// left behind if it overruns. NCCL may then still write to the window, and until that thread has
/// ended the process gets no other communicator.
class Communicator {
 public:
  static constexpr int kContexts = 4;

  struct Plan {
    /// Each member's, which that member made.
    std::vector<ncclUniqueId> ids;
    int member = 0;
    /// A whole VMM allocation.
    Mapping window;
    uint64_t window_bytes = 0;
    int signals = 0;
    int counters = 0;
    /// Entries that each queue is to have, or 0 for NCCL's default.
    int queue_depth = 0;
    /// Makes the GPU current on the calling thread.
    std::function<absl::Status()> select_device;
    /// How long the destructor waits for NCCL.
    absl::Duration close_limit = absl::Seconds(10);
  };

  /// All members call this at about the same time.
  static absl::StatusOr<std::unique_ptr<Communicator>> Create(const Library& library, Plan plan,
                                                              absl::Time deadline);

  Communicator(const Communicator&) = delete;
  /// Needs no other member.
  ~Communicator();

  const NcclNet& net() const;
  /// The first error that NCCL has found in the background.
  absl::Status error() const;

 private:
  class Session;

  explicit Communicator(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  const std::shared_ptr<Session> session_;
};

}  // namespace expertd::gin
