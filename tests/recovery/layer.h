#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "expertd/client.h"
#include "kernels/host/backend.h"
#include "reference/batch.h"

namespace expertd::test {

/// A rank's dispatch and combine, at fixed addresses in its heap. On a GPU each is captured once,
/// as a graph.
class Layer {
 public:
  static absl::StatusOr<std::unique_ptr<Layer>> Create(Group& group, expertd_backend backend);

  struct Outcome {
    /// A bit for each rank that either operation went without.
    uint64_t missing = 0;
    /// How the results differ from the reference for the ranks that they say took part.
    absl::Status difference;
  };

  /// Runs both on the batch of that number. An error is the group's.
  absl::StatusOr<Outcome> Step(int64_t number);

 private:
  using Call = std::function<absl::Status()>;

  Layer(Group& group, std::unique_ptr<Backend> device);

  absl::Status Prepare(bool capture);
  template <class T>
  absl::Status Allocate(T*& buffer, uint64_t bytes);
  template <class T>
  absl::Status Upload(const void* to, const std::vector<T>& values);
  template <class T>
  absl::StatusOr<std::vector<T>> Download(const void* from, uint64_t count);
  /// Runs a call, and returns the ranks that it has gone without.
  absl::StatusOr<std::vector<int>> Run(const Call& call, const int32_t* missing);

  Group& group_;
  const expertd_group_info info_;
  const std::unique_ptr<Backend> device_;
  std::shared_ptr<void> stream_;
  expertd_dispatch_args dispatch_{};
  expertd_combine_args combine_{};
  Call run_dispatch_;
  Call run_combine_;
};

}  // namespace expertd::test
