#include "daemon/board_page.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include "kernels/protocol/atomics.h"

namespace expertd {

absl::StatusOr<Fd> BoardPage::CreateFile() {
  Fd file(memfd_create("expertd-board", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), kBoardBytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a board");
  }
  return file;
}

absl::StatusOr<BoardPage> BoardPage::Map(int fd) {
  void* page = mmap(nullptr, kBoardBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (page == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map a board");
  return BoardPage(static_cast<Board*>(page));
}

void BoardPage::SetAbort(Abort reason) const {
  Replace(board_->abort, static_cast<uint64_t>(Abort::kNone), static_cast<uint64_t>(reason));
}

void BoardPage::SetGone(int peer) const {
  std::atomic_ref(board_->gone[peer / 64])
      .fetch_or(uint64_t{1} << (peer % 64), std::memory_order_release);
}

void BoardPage::Unmapper::operator()(Board* board) const { munmap(board, kBoardBytes); }

}  // namespace expertd
