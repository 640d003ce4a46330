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

}  // namespace

absl::StatusOr<GroupMemory> GroupMemory::Map(Backend& backend, const NodeFiles& files,
                                             const Terms& terms, int rank) {
  const WindowLayout& layout = terms.layout;
  if (std::ssize(files.window_ids) != terms.local_ranks) {
    return absl::InternalError(absl::StrFormat("the daemon gave %d windows for %d ranks",
                                               files.window_ids.size(), terms.local_ranks));
  }

  GroupMemory memory;
  EXPERTD_ASSIGN_OR_RETURN(memory.board_, MapBoard(files.fds.board));
  EXPERTD_ASSIGN_OR_RETURN(memory.pinned_board_, backend.Pin(memory.board_.get(), kBoardBytes));
  EXPERTD_ASSIGN_OR_RETURN(memory.windows_, WindowMap::Create(backend, files.window_ids,
                                                              files.fds.windows, layout.bytes()));
  memory.view_ = {.window_bytes = layout.bytes(),
                  .layout = layout,
                  .rank = rank,
                  .board = At<Board>(memory.pinned_board_.get(), 0),
                  .ranks_before = terms.first_local_rank,
                  .ranks_behind = layout.ranks - terms.first_local_rank - terms.local_ranks};
  memory.view_.SetWindows(memory.windows_.start());
  return memory;
}

absl::Status GroupMemory::Update(Session& session) {
  EXPERTD_ASSIGN_OR_RETURN(const auto files, session.FetchNewWindows(windows_.ids()));
  return files ? windows_.Update(files->window_ids, files->fds.windows) : absl::OkStatus();
}

}  // namespace expertd::client
