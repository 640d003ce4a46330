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

  ErrorWatch(const QueueMemory& memory, Report report);
  ~ErrorWatch();

 private:
  void Run() const;

  const QueueMemory& memory_;
  const Report report_;
  Notification stopping_;
  std::thread thread_;
};

}  // namespace expertd::mlx5
