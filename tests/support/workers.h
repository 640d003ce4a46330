// Runs a test's body in several processes.
#pragma once

#include <atomic>
#include <functional>
#include <span>

#include "absl/time/time.h"

namespace expertd::test {

/// What a body knows of its own process and of the others.
class Worker {
 public:
  /// One for each worker, in memory that all share.
  struct Progress {
    std::atomic<uint64_t> meetings;
    std::atomic<bool> ended;
  };

  Worker(int rank, std::span<Progress> progress, absl::Time deadline)
      : rank_(rank), progress_(progress), deadline_(deadline) {}

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(progress_.size()); }

  /// A barrier on the host, which does not involve the product. It waits for no worker that has
  /// ended, and not beyond the time limit; it returns whether all came.
  bool Meet();

  /// Whether the time limit has passed. A long loop should then end.
  bool overdue() const;

 private:
  const int rank_;
  const std::span<Progress> progress_;
  const absl::Time deadline_;
};

struct WorkerOptions {
  /// Workers that take longer fail the test.
  absl::Duration time_limit = absl::Minutes(3);
  /// How much longer they then have to end by themselves.
  absl::Duration grace = absl::Seconds(30);
  /// Whether they are then killed, or left running. Killing a process that has a kernel running
  /// faults every other client of its MPS server.
  bool may_kill = true;
};

/// Forks `ranks` processes, runs `body` in each, and waits for them. Their GoogleTest failures and
/// skips, from any thread, become the current test's, as does a crash.
///
/// Neither CUDA nor gRPC survives a fork: the calling process must not have used them, in this test
/// or an earlier one. A test that needs them throughout can run in a single worker.
void RunWorkers(int ranks, const std::function<void(Worker&)>& body,
                const WorkerOptions& options = {});

}  // namespace expertd::test
