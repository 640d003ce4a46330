#pragma once

#include <thread>

#include "base/clock.h"
#include "daemon/transport/mlx5/queue_memory.h"

namespace expertd::mlx5 {

/// A thread that reads the completion entries now and then. Kernels look at one only when they
/// need room, and a rank that waits for an answer to a lost request would not.
class ErrorWatch {
 public:
  /// Gets a queue whose entry is an error, and what the entry means, once for each queue.
  using Report = std::function<void(int queue, std::string_view cause)>;

  /// What an entry that is an error means.
  static std::string CauseOf(const QueueMemory& memory, int queue, const Completion& entry);

  /// The thread also calls `chore` each time it looks.
  ErrorWatch(const QueueMemory& memory, Report report, std::function<void()> chore);
  ~ErrorWatch();

 private:
  void Run() const;

  const QueueMemory& memory_;
  const Report report_;
  const std::function<void()> chore_;
  Notification stopping_;
  std::thread thread_;
};

}  // namespace expertd::mlx5
