#include "client/memory.h"

#include <sys/mman.h>

#include <cerrno>

#include "absl/strings/str_format.h"

namespace expertd::client {
namespace {

absl::StatusOr<std::shared_ptr<Board>> MapBoard(const Fd& fd) {
  void* page = mmap(nullptr, kBoardBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (page == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the board");
  return std::shared_ptr<Board>(static_cast<Board*>(page),
                                [](Board* board) { munmap(board, kBoardBytes); });
}

/// Removes from `files` every window except the one at the index `own`.
void DropPeers(NodeFiles& files, int own) {
  std::vector<Fd> kept;
  auto file = files.fds.windows.begin();
  for (int i = 0; i < std::ssize(files.window_ids) && file != files.fds.windows.end(); ++i) {
    if (files.window_ids[i] == 0) continue;
    if (i == own) {
      kept.push_back(std::move(*file));
    } else {
      files.window_ids[i] = 0;
    }
    ++file;
  }
  files.fds.windows = std::move(kept);
}

}  // namespace

absl::StatusOr<GroupMemory> GroupMemory::Map(Backend& backend, NodeFiles& files, const Terms& terms,
                                             int rank) {
  const WindowLayout& layout = terms.layout;
  if (std::ssize(files.window_ids) != terms.local_ranks) {
    return absl::InternalError(absl::StrFormat("the daemon gave %d windows for %d ranks",
                                               files.window_ids.size(), terms.local_ranks));
  }

  GroupMemory memory;
  EXPERTD_ASSIGN_OR_RETURN(memory.board_, MapBoard(files.fds.board));
  EXPERTD_ASSIGN_OR_RETURN(memory.pinned_board_, backend.Pin(memory.board_.get(), kBoardBytes));
  const auto map = [&] {
    return WindowMap::Create(backend, files.window_ids, files.fds.windows, layout.bytes());
  };
  absl::StatusOr<WindowMap> windows = map();
  // Fall back to the rank's own window, unless the error is only a lack of memory.
  if (!windows.ok() && !absl::IsResourceExhausted(windows.status())) {
    memory.peer_access_ = windows.status();
    DropPeers(files, rank - terms.first_local_rank);
    windows = map();
  }
  EXPERTD_ASSIGN_OR_RETURN(memory.windows_, std::move(windows));
  memory.view_ = {.window_bytes = layout.bytes(),
                  .layout = layout,
                  .rank = rank,
                  .board = At<Board>(memory.pinned_board_.get(), 0),
                  .ranks_before = terms.first_local_rank,
                  .ranks_behind = layout.ranks - terms.first_local_rank - terms.local_ranks};
  memory.view_.SetWindows(memory.windows_.start());
  return memory;
}

absl::Status GroupMemory::Update(Session& session, bool needs_peers) {
  // A worker's own window stays the same for as long as it is in the group.
  if (!peer_access_.ok() && !needs_peers) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const auto files, session.FetchNewWindows(windows_.ids()));
  if (!files) return absl::OkStatus();
  absl::Status status = windows_.Update(files->window_ids, files->fds.windows);
  if (absl::IsResourceExhausted(status)) return status;
  peer_access_ = std::move(status);
  return absl::OkStatus();
}

}  // namespace expertd::client
