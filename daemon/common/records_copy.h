// How the supervisor has an engine bring Board::copy up to date, and reads it.
#pragma once

#include <memory>

#include "absl/time/time.h"
#include "kernels/abi/records.h"

namespace expertd {

/// Wakes the engine's copier, and returns what `answered` will reach once it is done.
uint64_t AskForCopy(RecordsCopy& copy);
/// The copier sleeps here until `asked` differs from `seen`. It may wake earlier.
void AwaitAsking(RecordsCopy& copy, uint64_t seen, absl::Duration limit);

struct RecordsRead {
  /// A private copy, but no more trustworthy than the board, which the worker can write.
  std::unique_ptr<RecordsCopy> copy;
  /// The engine has not answered by the deadline, so this is what it copied last.
  bool stale;
};

/// `ticket` is from AskForCopy(). Past the deadline it returns what there is, without waiting.
RecordsRead ReadCopy(const RecordsCopy& copy, uint64_t ticket, absl::Time deadline);

}  // namespace expertd
