// Locks on a board's file, by which worker and engine show that they live. The kernel drops a
// process's lock when that ends, and any process can see it, from any PID namespace. A worker also
// shows that it runs, by a pulse.
#pragma once

#include <fcntl.h>

#include "absl/time/time.h"
#include "kernels/abi/board.h"

namespace expertd {

enum class Lifeline : off_t { kEngine, kWorker };

/// Lasts until the process closes any descriptor of the file.
inline bool HoldLifeline(int board, Lifeline line) {
  struct flock lock {
    .l_type = F_WRLCK, .l_start = static_cast<off_t>(line), .l_len = 1
  };
  return fcntl(board, F_SETLK, &lock) == 0;
}

/// Whether another process holds it.
inline bool IsHeld(int board, Lifeline line) {
  struct flock lock {
    .l_type = F_WRLCK, .l_start = static_cast<off_t>(line), .l_len = 1
  };
  return fcntl(board, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

/// A thread of the worker counts Board::pulse up this often.
constexpr absl::Duration kPulseInterval = absl::Milliseconds(250);

}  // namespace expertd
