#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "daemon/transport/common/transport.h"
#include "kernels/host/backend.h"

namespace expertd {

/// A thread that copies the kernels' records from a rank's window to its board: when the supervisor
/// asks, at shutdown, and every second, so that a crash of the engine loses little. It launches no
/// kernel, so it also works while the rank's kernels are stuck.
class RecordCopier {
 public:
  /// What the engine's transports have sent to each rank; empty on one node.
  using Links = std::function<std::vector<LinkCounters>()>;

  /// Call it before the rank's first command. `board` is the host's address of view.board, and is
  /// pinned. With `record` false, kernels record nothing.
  static absl::StatusOr<std::unique_ptr<RecordCopier>> Start(Backend& backend, const View& view,
                                                             Board& board, bool record,
                                                             Links links);

  RecordCopier(const RecordCopier&) = delete;
  RecordCopier& operator=(const RecordCopier&) = delete;
  ~RecordCopier();

 private:
  /// A running total that survives its source counter's restart from 0, as at a reset.
  struct Sum {
    uint64_t total = 0;
    uint64_t last = 0;

    uint64_t Update(uint64_t counter);
  };
  struct PeerSums {
    Sum waited_ns, put_bytes, puts, signals;
  };

  RecordCopier(Backend& backend, const View& view, RecordsCopy& copy, Links links);

  void Run();
  absl::Status CopyWindow();
  void CopyLinks();

  Backend& backend_;
  const View view_;
  RecordsCopy& copy_;
  const Links links_;
  std::shared_ptr<void> stream_;
  std::vector<PeerSums> peers_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace expertd
