// What the records of this node's ranks say.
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
  /// Ranks on one device have one clock.
  std::string device;
  /// Whether it has an engine to ask.
  bool has_engine;
  std::shared_ptr<Board> board;
};

/// Has all engines copy their records at once, and visits each rank's in order. However many of
/// them are stuck, it waits for a second at most.
void ForEachRecords(std::span<const RankBoard> ranks,
                    absl::FunctionRef<void(const RankBoard&, const RecordsRead&)> visit);

/// A command that a kernel has run.
struct PastCommand : RecordedCommand {
  int lane;
  uint64_t sequence;
  uint64_t began_ns;
  uint64_t ended_ns;
};

/// By lane, and oldest first. It leaves out records that are torn or make no sense.
std::vector<PastCommand> PastCommands(const Records& records);

}  // namespace expertd
