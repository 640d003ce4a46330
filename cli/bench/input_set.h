#pragma once

#include <array>
#include <vector>

#include "cli/bench/batches.h"
#include "cli/bench/member.h"
#include "reference/dispatch.h"

namespace expertd::cli {

/// One rank's buffers for a dispatch and its combine, with room for any batch of the plan.
///
/// The expert layout is mostly unused rows. Only the used ones are written and read back, so a
/// check costs what the operation moves, and host pages that nothing uses stay untouched.
class InputSet {
 public:
  static absl::StatusOr<uint64_t> Bytes(const Plan& plan);
  static absl::StatusOr<InputSet> Create(Member& member);

  /// Writes the inputs of both directions.
  absl::Status Load(reference::Batch batch);
  /// Overwrites the outputs and the handle, so that only operations after it can pass Check().
  absl::Status Poison();
  /// On a GPU with the doorbell these only queue the operation.
  absl::Status Dispatch();
  absl::Status Combine();
  /// Waits for both, and returns DataLoss if any output differs from the reference.
  absl::Status Check();

  const reference::Batch& batch() const { return batch_; }
  /// Rows that this rank receives.
  int64_t rows() const { return std::ssize(received_.deliveries); }

 private:
  enum Part {
    kX,
    kXScales,
    kIds,
    kWeights,
    kExpertOutputs,
    kOut,
    // Poison() fills all from here on.
    kOutScales,
    kOutIds,
    kOutWeights,
    kExpertCounts,
    kSourceCounts,
    kHandle,
    kCombined,
    kParts
  };
  using Sizes = std::array<uint64_t, kParts>;

  /// A part that the shape does not use has no bytes.
  static absl::StatusOr<Sizes> SizesFor(const expertd_shape& shape, int ranks);

  explicit InputSet(Member& member) : member_(&member) {}

  template <class T = std::byte>
  T* Get(Part part) const {
    return sizes_[part] == 0 ? nullptr : reinterpret_cast<T*>(parts_[part]);
  }
  absl::Status Copy(void* to, const void* from, uint64_t bytes);
  absl::Status CheckDispatch();
  absl::Status CheckCombine();
  absl::StatusOr<std::vector<std::byte>> Download(Part part);

  Member* member_;
  std::array<std::byte*, kParts> parts_{};
  reference::Batch batch_;
  reference::Plan received_;
  Sizes sizes_{};
};

}  // namespace expertd::cli
