// Reads the records that the kernels of this node's ranks have written.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/common/records_copy.h"
#include "kernels/abi/board.h"

namespace expertd {

/// A rank of this node.
struct RankBoard {
  std::string group;
  int rank;
  int ranks;
  /// Ranks on the same device share a clock, which traces use to align them.
  std::string device;
  /// Whether an engine is running that can refresh the records.
  bool has_engine;
  std::shared_ptr<Board> board;
};

/// Asks all engines at once to copy their records, then visits each rank's in order. It waits at
/// most a second in all, however many engines are stuck.
void ForEachRecords(std::span<const RankBoard> ranks,
                    absl::FunctionRef<void(const RankBoard&, const RecordsRead&)> visit);

/// A command that a kernel has run.
struct PastCommand : RecordedCommand {
  int lane;
  uint64_t sequence;
  uint64_t began_ns;
  uint64_t ended_ns;
};

/// The recorded commands, by lane and oldest first. Torn or invalid records are left out.
std::vector<PastCommand> PastCommands(const Records& records);

}  // namespace expertd
