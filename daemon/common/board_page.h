#pragma once

#include <memory>
#include <string_view>

#include "absl/time/time.h"
#include "base/fd.h"
#include "base/status.h"
#include "kernels/abi/board.h"

namespace expertd {

/// A board, mapped into this process. The worker can write all of it, so nothing read from it is
/// to be trusted.
class BoardPage {
 public:
  /// A memfd of zeros. It is sealed, so that no worker can shrink it under the daemon's mappings.
  static absl::StatusOr<Fd> CreateFile();
  static absl::StatusOr<BoardPage> Map(int fd);

  Board& board() const { return *board_; }

  /// Makes the rank's waits give up. Only the first reason is kept.
  void SetAbort(Abort reason) const;
  /// Tells the rank that `peer` will post nothing more.
  void SetGone(int peer) const;
  /// Also sets a grace that kernels wait beyond the timeout, so that the watchdog judges first.
  void SetTimeout(absl::Duration timeout) const;
  absl::Duration timeout() const;
  /// Says why the rank's operations fail. Only the first text is kept.
  void SetDetail(std::string_view detail) const;
  /// Breaks the group with a Revocation.
  void SetVerdict(uint64_t revocation) const;
  /// Clears the last epoch's state, except for the proxy's rings. No kernel of the rank may run.
  void Clear() const;

 private:
  struct Unmapper {
    void operator()(Board* board) const;
  };

  explicit BoardPage(Board* board) : board_(board) {}

  std::unique_ptr<Board, Unmapper> board_;
};

}  // namespace expertd
