#pragma once

#include <memory>

#include "base/fd.h"
#include "base/status.h"
#include "kernels/protocol/board.h"

namespace expertd {

/// A board, mapped into this process. The worker can write all of it, so nothing read from it is
/// to be trusted.
class BoardPage {
 public:
  /// A memfd of zeros. It is sealed, so that no worker can shrink it under the daemon's mappings.
  static absl::StatusOr<Fd> CreateFile();
  static absl::StatusOr<BoardPage> Map(int fd);

  Board& board() const { return *board_; }

  /// Makes the rank's waits give up. The first reason stays.
  void SetAbort(Abort reason) const;
  /// Tells the rank that `peer` will post nothing more.
  void SetGone(int peer) const;

 private:
  struct Unmapper {
    void operator()(Board* board) const;
  };

  explicit BoardPage(Board* board) : board_(board) {}

  std::unique_ptr<Board, Unmapper> board_;
};

}  // namespace expertd
