#pragma once

#include "kernels/host/backend.h"
#include "kernels/net/mlx5_greeting.h"

namespace expertd::mlx5 {

/// The device that posts to the queues: a GPU, or this process's threads.
class Poster {
 public:
  virtual ~Poster() = default;

  /// Gives the device's address for a page of the NIC's registers.
  virtual absl::StatusOr<Mapping> MapRegisters(void* page, uint64_t bytes) = 0;
  /// As ServeOptions::launch.
  virtual absl::Status Launch(const Port& port, const View& view, const Service& service, int sms,
                              Stream stream) = 0;
  /// Runs Port::Flush() on the stream. `late` is in the device's memory.
  virtual absl::Status Flush(const Port& port, int ranks, uint64_t limit_ns, int* late,
                             Stream stream) = 0;
  /// Runs mlx5::Greet() on the stream.
  virtual absl::Status Greet(const Port& port, int ranks, const Greeting& greeting,
                             Stream stream) = 0;
};

std::unique_ptr<Poster> CpuPoster();
/// Only in a build with CUDA.
absl::StatusOr<std::unique_ptr<Poster>> GpuPoster(Backend& backend);

}  // namespace expertd::mlx5
