// The signals with which the kernel that writes a combine's rows says that some are complete. The
// combine can then run beside that kernel, as in SGLang's single-batch overlap.
//
// Signals are no part of a command, and no engine sees them. A persistent kernel could not leave
// its SMs to the GEMM that writes the rows, so a kernel on the worker's own stream waits for them:
// the send half of low_latency/signalled_send.h, or else the gate of signal_gate.h.
#pragma once

#include "kernels/protocol/fp8_scale.h"
#include "kernels/protocol/wait.h"

namespace expertd {

/// As in expertd_combine_args, but with the defaults filled in.
struct RowSignals {
  /// [local experts][of_expert], or null for a call without signals.
  const int32_t* words;
  int32_t of_expert;
  /// The rows that one signal stands for.
  int32_t rows;
  int32_t value;
  int32_t sms;

  /// The signal of a row of the expert layout, whose experts have `capacity` rows each.
  EXPERTD_HD int Of(int row, int capacity) const {
    return row / capacity * of_expert + row % capacity / rows;
  }

  /// Acquire order: whoever sees the value sees the rows.
  EXPERTD_HD int32_t Load(int signal) const {
#ifdef __CUDA_ARCH__
    int32_t word = 0;
    asm volatile("ld.acquire.sys.global.s32 %0, [%1];"
                 : "=r"(word)
                 : "l"(words + signal)
                 : "memory");
    return word;
#else
    return __atomic_load_n(words + signal, __ATOMIC_ACQUIRE);
#endif
  }
  EXPERTD_HD bool HasCome(int signal) const { return Load(signal) >= value; }
};

/// What Fault::wanted holds where a wait for a signal was given up. It is never 0.
struct MissedSignal {
  /// 1 + the signal's index.
  int32_t number;
  int32_t found;
};

/// One thread's waits for the signals of one call, which together may take the group's timeout.
///
/// Peers wait for this rank meanwhile. The wait is not posted on the board, so the watchdog rightly
/// blames this rank as late. The wait also gets no grace, so it gives up before the peers do.
class SignalWait {
 public:
  EXPERTD_HD SignalWait(const RowSignals& signals, uint64_t now) : signals_(signals), began_(now) {}

  /// Polls until awaited() returns -1 in place of a pending signal's index. Returns false if the
  /// wait is given up, which fails the call and breaks the group.
  template <class Context, class Awaited>
  EXPERTD_HD bool While(Context& c, Awaited awaited) {
    int signal = -1;
    uint64_t waited = 0;
    const auto ends = [&] {
      if ((signal = awaited()) < 0) return true;
      waited = c.team.Now() - began_;
      if (EXPERTD_RARELY(waited >= limit_ns_)) limit_ns_ = LoadRelaxed(c.view.board->timeout_ns);
      return waited >= limit_ns_;
    };
    Revocation reason = Await(c.team, c.view, c.command.lane, c.rank(), ends, Waiter::kFollows);
    if (!EXPERTD_RARELY(signal >= 0)) return true;
    if (!reason) reason = Revocation::For(Cause::kTimeout, c.rank(), c.rank(), waited);
    Fault fault = Revoke(c.view, reason).fault();
    if (fault.rank == c.rank()) {
      fault.wanted = BitCast<int64_t>(MissedSignal{signal + 1, signals_.Load(signal)});
    }
    c.Fail(fault);
    return false;
  }

 private:
  const RowSignals& signals_;
  const uint64_t began_;
  /// The board lies across the PCIe bus, so only a wait that has outlasted this reads the timeout.
  uint64_t limit_ns_ = 25 * kBoardIntervalNs;
};

}  // namespace expertd
