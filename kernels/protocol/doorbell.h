// The doorbell: how a worker's stream hands a command to a lane's persistent kernel.
//
// Kernels come in generations. One word, the bell, holds the generation and the number of rings so
// far. A ringer adds one ring. An idle leader parks by replacing the bell with the next generation,
// which fails if a ring came first. So each ring belongs to exactly one generation, and the ringer
// learns which: it tags the command's words with it and wakes that generation, in case it still
// waits. A block that sees the right tag on every word has the whole command, with no second read.
#pragma once

#include <cstring>

#include "kernels/protocol/abandon.h"
#include "kernels/protocol/admit.h"

namespace expertd {

constexpr uint64_t kOneRing = uint64_t{1} << Doorbell::kGenerationBits;

EXPERTD_HD constexpr uint64_t GenerationOf(uint64_t bell) { return bell % kOneRing; }

/// The tag of the command that made the bell read `bell`.
EXPERTD_HD constexpr uint64_t TagOf(uint64_t bell) {
  return (bell / kOneRing << 16 | (bell & 0xffff)) << 32;
}

struct RingState {
  uint64_t bell;
  uint64_t done;
  /// Why this ringer or an earlier one has given up, as a Revocation, or 0.
  uint64_t abandoned;
};

/// Rings, and waits until the command has been served. One block does this; `state` is its shared
/// memory. team.PublishWord() stores a word behind all that the stream has written, and team.Wake()
/// stores one that a parked kernel may be waiting on.
template <class Team>
EXPERTD_HD void Ring(Team& team, const View& view, int lane, const Command& command,
                     RingState& state) {
  Doorbell& doorbell = view.control(view.rank).lanes[lane].doorbell;
  if (team.thread() == 0) {
    state.done = LoadRelaxed<Scope::kGpu>(doorbell.done);
    state.abandoned = LoadRelaxed<Scope::kGpu>(doorbell.abandoned);
    state.bell = AddRelaxed<Scope::kGpu>(doorbell.bell, kOneRing) + kOneRing;
  }
  team.Sync();
  if (EXPERTD_RARELY(state.abandoned != 0)) {
    // Taking the ring back spares every other command a wait for that load.
    if (team.thread() == 0) AddRelaxed<Scope::kGpu>(doorbell.bell, 0 - kOneRing);
    return FailUnserved(view, lane, command, {state.abandoned}, team.thread(), team.threads());
  }
  for (int i = team.thread(); i < Doorbell::kWords; i += team.threads()) {
    uint32_t word = 0;
    memcpy(&word, reinterpret_cast<const std::byte*>(&command) + i * sizeof word, sizeof word);
    team.PublishWord(doorbell.command[i], TagOf(state.bell) | word);
  }
  Revocation given_up;
  if (team.thread() == 0) {
    team.Wake(doorbell.wake, GenerationOf(state.bell));
    const auto served = [&] {
      return LoadAcquire<Scope::kGpu>(doorbell.done) - state.done >= kWhole;
    };
    given_up = Await(team, view, lane, -1, served);
    if (EXPERTD_RARELY(given_up)) Abandon(team, doorbell, given_up, served);
  }
  if (!EXPERTD_RARELY(team.SyncAny(static_cast<bool>(given_up)))) return;
  FailUnserved(view, lane, command, given_up, team.thread(), team.threads());
}

/// The watch that a thread of the leading block keeps over the bell while it waits for a command.
class Parker {
 public:
  EXPERTD_HD Parker(const View& view, const Service& service, uint64_t now)
      : view_(view), service_(service), next_look_(now + kBoardIntervalNs / 4) {}

  /// Parks if it is time to. `word` was read as `bell`, and reads `served` while nobody rings.
  EXPERTD_HD void ParkIfIdle(uint64_t& word, uint64_t bell, uint64_t served, uint64_t now,
                             uint64_t idle_ns) {
    if (now >= next_look_) {
      next_look_ = now + 5 * kBoardIntervalNs;
      draining_ = LoadRelaxed(view_.board->draining) != 0;
    }
    if (bell == served && (draining_ || idle_ns >= service_.park_after_ns)) {
      Replace<Scope::kGpu>(word, served, served + 1);
    }
  }

  /// Mends a bell that no ringer can have left, or whose command never comes, by parking.
  EXPERTD_HD void ParkIfBroken(uint64_t& word, uint64_t bell, uint64_t served, uint64_t now) {
    // A ringer writes its command within moments of its ring, but may lose the GPU in between.
    constexpr uint64_t kCommandOverdueNs = 10'000'000'000;
    if (bell == served || GenerationOf(bell) == GenerationOf(served) + 1) return;
    if (bell != rung_) {
      rung_ = bell;
      rung_at_ = now;
    }
    if (bell == served + kOneRing && now - rung_at_ < kCommandOverdueNs) return;
    if (!Replace<Scope::kGpu>(word, bell, served + 1)) return;
    PostFailure(view_, {{Cause::kBadDoorbell}, Op{}, service_.lane});
  }

 private:
  const View& view_;
  const Service& service_;
  uint64_t next_look_;
  uint64_t rung_ = 0;
  uint64_t rung_at_ = 0;
  bool draining_ = false;
};

/// Waits for the command of the ring after `served`. Returns false if the kernel parks instead,
/// which is also what bounds the wait.
template <class Team>
EXPERTD_HD bool AwaitCommand(Team& team, Doorbell& doorbell, uint64_t served, Parker& parker,
                             Command& command) {
  const uint64_t tag = TagOf(served + kOneRing);
  const uint64_t start = team.Now();
  bool parked = false;
  for (int i = team.thread(); i < Doorbell::kWords && !parked; i += team.threads()) {
    while (!parked) {
      const uint64_t bell = LoadRelaxed<Scope::kGpu>(doorbell.bell);
      const uint64_t word = LoadAcquire<Scope::kGpu>(doorbell.command[i]);
      if ((word ^ tag) >> 32 == 0) {
        const auto value = static_cast<uint32_t>(word);
        memcpy(reinterpret_cast<std::byte*>(&command) + i * sizeof value, &value, sizeof value);
        break;
      }
      parked = GenerationOf(bell) != GenerationOf(served);
      const uint64_t now = team.Now();
      if (team.block() == 0) {
        parker.ParkIfBroken(doorbell.bell, bell, served, now);
        if (i == 0) parker.ParkIfIdle(doorbell.bell, bell, served, now, now - start);
      }
      team.Pause(now - start);
    }
  }
  return !team.SyncAny(parked);
}

/// One generation of a lane's persistent kernel: calls run(command, geometry) until it parks.
template <class Team, class Runner>
EXPERTD_HD void ServeWith(Team& team, const View& view, const Service& service, ServeState& state,
                          Runner run) {
  Doorbell& doorbell = view.control(view.rank).lanes[service.lane].doorbell;
  Parker parker(view, service, team.Now());
  ForEach(team, ServeState::kKinds, [&](int kind) { state.admitted[kind].valid = false; });
  const uint64_t rings = LoadRelaxed<Scope::kGpu>(doorbell.done) / kWhole;
  if (team.SyncAny(LoadRelaxed<Scope::kGpu>(doorbell.abandoned) != 0)) return;
  for (uint64_t served = service.generation + rings * kOneRing;
       AwaitCommand(team, doorbell, served, parker, state.rung); served += kOneRing) {
    const Admitted* admitted =
        state.rung.op == Op::kPing ? nullptr : Admit(team, view, service, state);
    if (admitted != nullptr) {
      team.FenceRows();
      run(admitted->command, admitted->geometry);
    }
    team.Sync();
    if (team.thread() == 0) {
      AddRelease<Scope::kGpu>(doorbell.done, ShareOfWhole(team.block(), team.blocks()));
    }
  }
}

template <class Team>
EXPERTD_HD void Serve(Team& team, const View& view, const Service& service, ServeState& state,
                      BlockState& block) {
  ServeWith(team, view, service, state,
            [&](const Command& command, const Geometry& geometry)
                EXPERTD_INLINED { Run(team, view, command, geometry, block); });
}

}  // namespace expertd
