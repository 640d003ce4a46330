#pragma once

#include <optional>
#include <string>

#include "reference/batch.h"
#include "tests/operations/block.h"
#include "tests/operations/options.h"
#include "tests/operations/sparse_rows.h"

namespace expertd::test {

/// One rank's side of an operation: its arguments, its buffers, and the check of its results.
class Call {
 public:
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  Rank& rank() const { return rank_; }
  const reference::Batch& batch() const { return batch_; }
  const Options& options() const { return options_; }
  /// Whether the constructor has succeeded.
  const absl::Status& prepared() const { return prepared_; }
  /// It has all buffers, unless sparse().
  const Block& block() const { return block_; }
  bool sparse() const { return sparse_.has_value(); }
  /// The batch and the options, for a failure's message.
  std::string Describe() const;

  /// Writes the inputs of `batch` and poisons the outputs. The constructor has done so once; a
  /// later batch has the same shape and token counts, and goes to the same addresses.
  absl::Status Load(reference::Batch batch);

  /// Queues one half, or both as one call. Like all below, it fails if the constructor has.
  absl::Status Issue(expertd_phase phase);
  /// Queues the whole operation, as the options say.
  absl::Status Issue();
  /// How a split call begins, which differs among ranks and batches.
  expertd_phase first_half() const;
  /// Issues the operation and waits for it. An error is the operation's own, and never a refusal.
  absl::Status Complete();

  /// Waits for the lane's stream, and compares all that the operation could touch to the reference.
  absl::Status Verify();
  /// The same, for an operation that should have failed.
  absl::Status VerifyFailed();

  /// Complete(), then Verify().
  absl::Status Run();

 protected:
  Call(Rank& rank, reference::Batch batch, const Options& options);

  bool by_token() const { return batch_.by_token(); }
  bool by_expert() const { return batch_.by_expert(); }
  expertd_launch Launch() const;

  /// Reserves the rows that this rank's experts see, in the block or as `sparse_`.
  template <class T>
  void AddExpertRows(std::string_view name, T*& field, int64_t rows, int64_t row_bytes) {
    if (rows * row_bytes < SparseRows::kLeastBytes) {
      return block_.Add(name, field, rows * row_bytes, 16);
    }
    auto taken = SparseRows::Take(rank_, options_.lane, options_.memory, rows, row_bytes);
    prepared_.Update(taken.status());
    if (taken.ok()) field = sparse_.emplace(*std::move(taken)).address();
  }
  /// Ends a constructor, once all buffers are reserved.
  void Prepare();

  Rank& rank_;
  reference::Batch batch_;
  reference::Plan plan_;
  const Options options_;
  Block block_;
  std::optional<SparseRows> sparse_;
  absl::Status prepared_;

 private:
  virtual const void* x() const = 0;
  virtual absl::Status Stage() = 0;
  virtual absl::Status Submit(expertd_phase phase) = 0;
  virtual absl::Status Check() = 0;
  virtual absl::Status CheckFailed() = 0;
};

}  // namespace expertd::test
