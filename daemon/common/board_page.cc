#include "daemon/common/board_page.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "kernels/abi/atomics.h"

namespace expertd {
namespace {

/// A century: short enough that timeout plus grace, in nanoseconds, fits a board's 64 bits.
constexpr absl::Duration kLongestTimeout = absl::Hours(876000);

}  // namespace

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

void BoardPage::SetTimeout(absl::Duration timeout) const {
  // The grace is another whole timeout, as waits along a chain of ranks add up, plus the second
  // that it takes to find a daemon silent.
  const absl::Duration bounded = std::min(timeout, kLongestTimeout);
  StoreRelease(board_->grace_ns, absl::ToInt64Nanoseconds(bounded + absl::Seconds(1)));
  StoreRelease(board_->timeout_ns, absl::ToInt64Nanoseconds(bounded));
}

absl::Duration BoardPage::timeout() const {
  return std::min(absl::Nanoseconds(LoadRelaxed(board_->timeout_ns) & INT64_MAX), kLongestTimeout);
}

void BoardPage::SetDetail(std::string_view detail) const {
  if (__atomic_load_n(board_->detail, __ATOMIC_RELAXED) != '\0') return;
  // Written backwards, so that a reader who sees the first character sees the whole text.
  for (size_t at = std::min(detail.size(), sizeof board_->detail); at-- > 0;) {
    __atomic_store_n(&board_->detail[at], detail[at], __ATOMIC_RELEASE);
  }
}

void BoardPage::SetVerdict(uint64_t revocation) const { StoreRelease(board_->verdict, revocation); }

void BoardPage::Clear() const {
  Board& board = *board_;
  std::ranges::fill(board.lanes, Board::Lane{});
  std::ranges::fill(board.failures, Board::Entry{});
  for (char& byte : board.detail) __atomic_store_n(&byte, '\0', __ATOMIC_RELAXED);
  std::ranges::fill(board.gone, 0);
  for (uint64_t* word : {&board.failures_taken, &board.draining, &board.verdict, &board.abort}) {
    StoreRelease(*word, 0);
  }
}

void BoardPage::Unmapper::operator()(Board* board) const { munmap(board, kBoardBytes); }

}  // namespace expertd
