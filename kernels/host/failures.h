// Turns what kernels leave on a board into errors for people.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "kernels/abi/board.h"

namespace expertd {

std::string_view OpName(Op op);
std::string_view BufferName(Buffer buffer);
/// The field's name in the public header, or a few words if it has none.
std::string_view FieldName(Field field);

/// The first failure since the last call by any process. Any later failures are dropped.
std::optional<Failure> TakeFailure(Board& board);

/// The rank's failure with this number, if the board holds it.
std::optional<Failure> ReadFailure(const Board& board, uint64_t number);

/// The board's newest failure, whether it has been taken or not.
std::optional<Failure> LastFailure(const Board& board);

/// What a message says of a group.
struct GroupNames {
  std::string_view group;
  /// The rank whose board held the failure.
  int rank;
  /// Optional: a few words on another rank, such as "pid 811".
  std::function<std::string(int rank)> describe_rank;
};

absl::Status FailureStatus(const Failure& failure, const GroupNames& names);

/// The error for a command that was refused before it reached a kernel.
absl::Status RefusalStatus(Op op, const Fault& fault);

}  // namespace expertd
