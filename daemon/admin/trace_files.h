#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/admin/node_view.h"

namespace expertd {

/// A thread that writes a group's trace to a file when one of its operations fails or a rank is
/// masked. It keeps the newest files only, so a group that fails in a loop fills no disk.
class TraceFiles {
 public:
  /// Creates the folder, and fails if it cannot be written.
  static absl::StatusOr<std::unique_ptr<TraceFiles>> Start(const std::string& folder,
                                                           NodeView node);

  TraceFiles(const TraceFiles&) = delete;
  TraceFiles& operator=(const TraceFiles&) = delete;
  ~TraceFiles();

  /// The part of Start() that can fail, for a rehearsal to try by itself.
  static absl::Status MakeFolder(const std::string& folder);

  /// Samples the node's ranks now, so that a rank that fails and leaves at once is not missed.
  void Notice() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Watched {
    RankBoard rank;
    absl::Time seen;
    uint64_t failures = 0;
  };
  struct Group {
    /// A rank stays listed briefly after it leaves, since it is likely the one at fault.
    std::map<int, Watched> ranks;
    uint64_t masks = 0;
    /// When the pending trace file is due, and the earliest time for the one after it.
    absl::Time due = absl::InfiniteFuture();
    absl::Time rested = absl::InfinitePast();
  };

  TraceFiles(std::filesystem::path folder, NodeView node)
      : folder_(std::move(folder)), node_(std::move(node)) {}

  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  void Look(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  /// Returns the ranks of each group whose file is due, and forgets ranks that left a while ago.
  std::vector<std::vector<RankBoard>> TakeDue(absl::Time now, bool all)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::string> Write(const std::vector<RankBoard>& ranks) const;
  void RemoveOldFiles() const;

  const std::filesystem::path folder_;
  const NodeView node_;
  absl::Mutex mutex_;
  std::map<std::string, Group> groups_ ABSL_GUARDED_BY(mutex_);
  Notification stop_;
  std::thread thread_;
};

}  // namespace expertd
