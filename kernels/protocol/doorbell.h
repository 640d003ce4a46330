// The doorbell: how a persistent kernel takes commands from a worker's stream. doorbell_kernel.h
// has the other side.
//
// Each launch of a persistent kernel is a generation. One word, the bell, holds the generation and
// the number of rings so far. A doorbell kernel adds one ring. An idle persistent kernel parks by a
// compare-and-swap of the bell to the next generation, which fails if a ring came first. So each
// ring belongs to exactly one generation, and the addition tells the doorbell kernel which. It tags
// the command's words accordingly, and wakes that generation in case it has not started. A block
// that sees the right tag on every word has the whole command, with no second read.
//
// A doorbell kernel starts before the stream's previous kernel has ended, and *knocks* (knock.h).
// A knock wakes a parked kernel ahead of the ring, and keeps an idle one from parking. It is only a
// hint, and may be lost or come to nothing.
#pragma once

#include <cstring>

#include "kernels/protocol/admit.h"

namespace expertd {

constexpr uint64_t kOneRing = uint64_t{1} << Doorbell::kGenerationBits;

EXPERTD_HD constexpr uint64_t GenerationOf(uint64_t bell) { return bell % kOneRing; }

/// The value of Doorbell::wake that starts a generation. The one before leaves the word 1 below
/// this, so a knock can set the lowest bit without knowing the generation.
EXPERTD_HD constexpr uint64_t WakeOf(uint64_t generation) { return 2 * generation + 1; }

/// How long a kernel awaits the ring that follows a knock. Meanwhile it holds SMs as an inline
/// kernel does that has been launched early.
constexpr uint64_t kPatienceForRingNs = 200'000;

/// The tag of the command that made the bell read `bell`.
EXPERTD_HD constexpr uint64_t TagOf(uint64_t bell) {
  return (bell / kOneRing << 16 | (bell & 0xffff)) << 32;
}

/// Names a doorbell in Control::last_rung.
EXPERTD_HD uint64_t OffsetOf(const View& view, const Doorbell& doorbell) {
  return reinterpret_cast<const std::byte*>(&doorbell) - view.window(view.rank);
}

/// A block's shared memory, beside the protocol's own. All state that lasts between commands lives
/// here, to leave every register to the running command.
struct ServeState {
  Admission admission;
  /// What the bell reads while nobody rings.
  uint64_t served;
  /// When the leading block next asks the board whether the engine is draining, and its answer.
  uint64_t next_look;
  bool draining;
  bool has_served;
};

EXPERTD_COLD void PostBadDoorbell(const View& view, int lane) {
  PostFailure(view, {{Cause::kBadDoorbell}, Op{}, lane});
}

/// Decides when a persistent kernel parks. Thread 0 of block 0 uses it to watch the bell while
/// waiting for a command.
class Parker {
 public:
  EXPERTD_HD Parker(const View& view, const Service& service, ServeState& state, Doorbell& doorbell)
      : view_(view), service_(service), state_(state), doorbell_(doorbell) {}

  /// Starts the loads of ParkIfIdle(), so that they add nothing to the time of a poll.
  EXPERTD_HD void Look() {
    done_ = LoadRelaxed<Scope::kGpu>(doorbell_.done);
    knocked_ = LoadRelaxed<Scope::kGpu>(doorbell_.knocked);
    last_rung_ = LoadRelaxed<Scope::kGpu>(view_.control(view_.rank).last_rung);
  }

  /// Parks once all blocks have been idle for `park_after_ns`, or later after a knock. An idle
  /// kernel parks at once if the engine drains, or if another of the rank's kernels has been rung
  /// and may need the SMs.
  EXPERTD_HD void ParkIfIdle(uint64_t bell, uint64_t now) {
    const uint64_t served = state_.served;
    const bool at_work = done_ % kWhole != 0;
    if (now >= state_.next_look) {
      state_.next_look = now + 5 * kBoardIntervalNs;
      state_.draining = LoadRelaxed(view_.board->draining) != 0;
    }
    if (bell != served || (at_work && !state_.draining)) return;
    if (idle_since_ == 0) idle_since_ = now;
    const bool in_the_way = last_rung_ != 0 && last_rung_ != OffsetOf(view_, doorbell_);
    const uint64_t stay_ns = Max(service_.park_after_ns, knocked_ != 0 ? kPatienceForRingNs : 0);
    if ((state_.draining || in_the_way || now - idle_since_ >= stay_ns) &&
        Replace<Scope::kGpu>(doorbell_.bell, served, served + 1)) {
      RaiseRelaxed(doorbell_.wake, WakeOf(GenerationOf(served + 1)) - 1);
    }
  }

  /// Parks to repair a bell whose value no doorbell kernel can have written, or whose command never
  /// comes. Any thread of block 0 may call this.
  EXPERTD_HD void ParkIfBroken(uint64_t bell, uint64_t now) {
    // A doorbell kernel writes its command right after its ring, but may be preempted in between.
    constexpr uint64_t kCommandOverdueNs = 10'000'000'000;
    const uint64_t served = state_.served;
    if (bell == served || GenerationOf(bell) == GenerationOf(served) + 1) return;
    if (bell != rung_) {
      rung_ = bell;
      rung_at_ = now;
    }
    if (bell == served + kOneRing && now - rung_at_ < kCommandOverdueNs) return;
    if (Replace<Scope::kGpu>(doorbell_.bell, bell, served + 1))
      PostBadDoorbell(view_, service_.lane);
  }

 private:
  const View& view_;
  const Service& service_;
  ServeState& state_;
  Doorbell& doorbell_;
  uint64_t done_ = 0;
  uint64_t knocked_ = 0;
  uint64_t last_rung_ = 0;
  uint64_t idle_since_ = 0;
  uint64_t rung_ = 0;
  uint64_t rung_at_ = 0;
};

EXPERTD_HD Doorbell& DoorbellOf(const View& view, const Service& service) {
  return view.control(view.rank).lanes[service.lane].doorbells[service.protocol];
}

/// Waits for the command of the next ring. Returns false if the kernel parks instead, which is also
/// what bounds the wait.
template <class Team>
EXPERTD_HD bool AwaitCommand(Team& team, const View& view, const Service& service,
                             ServeState& state) {
  Doorbell& doorbell = DoorbellOf(view, service);
  Parker parker(view, service, state, doorbell);
  const uint64_t tag = TagOf(state.served + kOneRing);
  const uint64_t start = team.Now();
  bool parked = false;
  EXPERTD_ROLLED
  for (int i = team.thread(); i < Doorbell::kWords && !parked; i += team.threads()) {
    while (!parked) {
      if (team.block() == 0 && i == 0) parker.Look();
      const uint64_t bell = LoadRelaxed<Scope::kGpu>(doorbell.bell);
      const uint64_t word = LoadAcquire<Scope::kGpu>(doorbell.command[i]);
      if ((word ^ tag) >> 32 == 0) {
        SetWordOf(state.admission.rung, i, static_cast<uint32_t>(word));
        break;
      }
      parked = GenerationOf(bell) != GenerationOf(state.served);
      const uint64_t now = team.Now();
      if (team.block() == 0) {
        parker.ParkIfBroken(bell, now);
        if (i == 0) parker.ParkIfIdle(bell, now);
      }
      team.Pause(now - start);
    }
  }
  if (team.SyncAny(parked)) return false;
  if (team.block() == 0 && team.thread() == 0) StoreRelaxed<Scope::kGpu>(doorbell.knocked, 0);
  return true;
}

template <class Team>
EXPERTD_HD void CopyAdmissions(Team& team, Admissions& to, const Admissions& from) {
  ForEach(team, static_cast<int>(sizeof to / sizeof(Unit)), [&](int i) {
    Unit* const unit = reinterpret_cast<Unit*>(&to) + i;
    const Unit* const source = reinterpret_cast<const Unit*>(&from) + i;
#ifdef __CUDA_ARCH__
    *unit = *source;  // A memcpy() would go byte by byte.
#else
    memcpy(unit, source, sizeof(Unit));
#endif
  });
}

// The steps of one generation of a persistent kernel. ServeWith() shows their order.

/// Returns false if the lane is not to be served.
template <class Team>
EXPERTD_HD bool BeginServing(Team& team, const View& view, const Service& service,
                             ServeState& state) {
  const uint64_t rings = LoadRelaxed<Scope::kGpu>(DoorbellOf(view, service).done) / kWhole;
  const uint64_t abandoned =
      LoadRelaxed<Scope::kGpu>(view.control(view.rank).lanes[service.lane].abandoned);
  CopyAdmissions(team, state.admission.last, *service.kept);
  if (team.thread() == 0) {
    state.served = service.generation + rings * kOneRing;
    state.next_look = team.Now() + kBoardIntervalNs / 4;
    state.draining = state.has_served = false;
  }
  return !team.SyncAny(abandoned != 0);
}

/// `outcome` is 0, Headway::kHalted or Headway::kRefused.
template <class Team>
EXPERTD_HD void EndCommand(Team& team, const View& view, const Service& service, ServeState& state,
                           uint64_t outcome) {
  if (team.thread() == 0) {
    state.served += kOneRing;
    state.has_served = true;
  }
  team.Sync();
  if (team.thread() == team.threads() - 1) {
    AddRelease<Scope::kGpu>(DoorbellOf(view, service).done,
                            ShareOfWhole(team.block(), team.blocks()) + outcome);
  }
}

/// Returns the command that has come. A ping or a refused command ends here, and gives null.
template <class Team>
EXPERTD_HD Admitted* TakeCommand(Team& team, const View& view, const Service& service,
                                 ServeState& state) {
  const bool pings = state.admission.rung.op == Op::kPing;
  Admitted* const admitted = pings ? nullptr : Admit(team, view, service, state.admission);
  if (admitted == nullptr) EndCommand(team, view, service, state, pings ? 0 : Headway::kRefused);
  return admitted;
}

template <class Team>
EXPERTD_HD void BeginCommand(Team& team, const View& view, const Service& service) {
  Advance(team, DoorbellOf(view, service),
          ShareOfWhole(team.block(), team.blocks()) * Headway::kBegun);
}

template <class Team>
EXPERTD_HD void EndServing(Team& team, const View& view, const Service& service,
                           ServeState& state) {
  // Block 0 may overwrite `kept` only after all blocks have read it, as they have once they have
  // all ended a command.
  if (team.block() == 0 && state.has_served &&
      !team.SyncAny(LoadAcquire<Scope::kGpu>(DoorbellOf(view, service).done) % kWhole != 0)) {
    CopyAdmissions(team, *service.kept, state.admission.last);
  }
}

/// Calls run(admitted) for each command until the kernel parks. run() returns false if it has left
/// the receive half of a command that `starts` undone.
template <class Team, class Runner>
EXPERTD_HD void ServeWith(Team& team, const View& view, const Service& service, ServeState& state,
                          Runner run) {
  if (!BeginServing(team, view, service, state)) return;
  while (AwaitCommand(team, view, service, state)) {
    const Admitted* const admitted = TakeCommand(team, view, service, state);
    if (admitted == nullptr) continue;
    BeginCommand(team, view, service);
    EndCommand(team, view, service, state, run(*admitted) ? 0 : Headway::kHalted);
  }
  EndServing(team, view, service, state);
}

}  // namespace expertd
