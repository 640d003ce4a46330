#pragma once

#include "client/session.h"
#include "kernels/host/window_map.h"
#include "proto/fd_socket.h"

namespace expertd::client {

/// A node's windows and one rank's board, mapped into the worker. Destroying it waits for the
/// device, so that no kernel loses its memory.
class GroupMemory {
 public:
  /// If peers' windows cannot be mapped, drops them from `files` and maps only the rank's own.
  static absl::StatusOr<GroupMemory> Map(Backend& backend, NodeFiles& files, const Terms& terms,
                                         int rank);

  /// Maps the windows that the node has gained. No operation may be under way. Once a peer's window
  /// has been denied, this tries again only for a worker that `needs_peers`.
  absl::Status Update(Session& session, bool needs_peers);

  /// OK while the worker maps every window of its node, and otherwise why it does not. A process
  /// that can open only its own GPU cannot import the memory of another. Peers' windows are then
  /// stand-ins, so only the engine can reach those ranks.
  const absl::Status& peer_access() const { return peer_access_; }

  const View& view() const { return view_; }
  /// The board at the host's address. view().board is the device's address.
  Board& board() const { return *board_; }

 private:
  GroupMemory() = default;

  // In reverse order of destruction: unmapping the windows waits for the device, and only then is
  // the board unpinned and unmapped.
  std::shared_ptr<Board> board_;
  Mapping pinned_board_;
  WindowMap windows_;
  absl::Status peer_access_;
  View view_{};
};

}  // namespace expertd::client
