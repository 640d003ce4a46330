#pragma once

#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/fd.h"
#include "client/interruption.h"
#include "kernels/abi/atomics.h"
#include "kernels/abi/board.h"
#include "proto/lifeline.h"

namespace expertd::client {

/// Shows the daemon that the worker is alive, is running and has the windows mapped. It also aborts
/// the rank's waits if the program interrupts them or the engine dies. The supervisor would notice
/// the engine's death sooner, but may have died too.
class LifelineKeeper {
 public:
  /// `file` is the process's only descriptor of `board`.
  LifelineKeeper(Fd file, Board& board, const Interruption& interruption)
      : file_(std::make_shared<Fd>(std::move(file))), board_(board), interruption_(interruption) {
    HoldLifeline(file_->get(), Lifeline::kWorker);
    thread_ = std::thread([this] { Watch(); });
  }
  ~LifelineKeeper() {
    stopping_.Notify();
    thread_.join();
  }

  const std::shared_ptr<const Fd>& file() const { return file_; }
  /// Suspends the check of the engine. A reset holds it, since it may replace the engine and then
  /// clear the board.
  absl::Mutex& pause() { return pause_; }

  /// Sets Board::abort, unless it already has a reason.
  void SetAbort(Abort reason) {
    Replace(board_.abort, static_cast<uint64_t>(Abort::kNone), static_cast<uint64_t>(reason));
  }

 private:
  void Watch() {
    uint64_t beats = 1;
    StoreRelaxed(board_.pulse, beats);
    while (!stopping_.WaitFor(kPulseInterval)) {
      StoreRelaxed(board_.pulse, ++beats);
      if (interruption_.raised()) SetAbort(Abort::kCancelled);
      if (!pause_.TryLock()) continue;
      if (!IsHeld(file_->get(), Lifeline::kEngine)) SetAbort(Abort::kEngineLost);
      pause_.Unlock();
    }
    StoreRelaxed(board_.pulse, 0);
  }

  const std::shared_ptr<const Fd> file_;
  Board& board_;
  const Interruption& interruption_;
  absl::Mutex pause_;
  Notification stopping_;
  std::thread thread_;
};

}  // namespace expertd::client
