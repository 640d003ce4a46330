#pragma once

#include "client/session.h"
#include "kernels/host/window_map.h"
#include "proto/fd_socket.h"

namespace expertd::client {

/// A node's windows and one rank's board, mapped into the worker. Destroying it waits for the
/// device, so that no kernel loses its memory.
class GroupMemory {
 public:
  static absl::StatusOr<GroupMemory> Map(Backend& backend, const NodeFiles& files,
                                         const Terms& terms, int rank);

  /// Maps the windows that the node has gained. No operation may be under way.
  absl::Status Update(Session& session);

  const View& view() const { return view_; }
  /// At the host's address; the view has the device's.
  Board& board() const { return *board_; }

 private:
  GroupMemory() = default;

  // The windows go first, which is what waits; then the board is unpinned, and then unmapped.
  std::shared_ptr<Board> board_;
  Mapping pinned_board_;
  WindowMap windows_;
  View view_{};
};

}  // namespace expertd::client
