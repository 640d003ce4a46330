// How a persistent kernel checks a command that a worker has rung.
#pragma once

#include "kernels/abi/check.h"
#include "kernels/protocol/run.h"

namespace expertd {

/// A command that has passed the checks. A worker repeats its shapes, so the next command of the
/// same kind usually needs only its buffers checked.
struct Admitted {
  bool valid;
  /// Which compiled form of the low-latency protocol runs the command.
  int32_t form;
  Command rung;
  /// `rung` with its buffers resolved to addresses.
  Command command;
  Geometry geometry;
  /// The geometry's `where` and `round_tokens` before any choice of zero-copy.
  Where where;
  int32_t round_tokens;
  BufferNeed needs[kBuffers];
  /// The region of each buffer of `rung`.
  Region regions[kBuffers];
};

/// The last command of each kind: for combine and for the rest, in each phase.
struct alignas(16) Admissions {
  static constexpr int kKinds = 6;

  Admitted of[kKinds];

  EXPERTD_HD Admitted& For(const Command& command) {
    const uint32_t phase = Min(static_cast<uint32_t>(command.phase), 2U);
    return of[2 * phase + (command.op == Op::kCombine ? 1 : 0)];
  }
};

/// What a persistent kernel is started with.
struct Service {
  int32_t lane;
  Protocol protocol;
  uint64_t generation;
  uint64_t park_after_ns;
  /// The region table. Entries change while the kernel runs, except those a rung command uses.
  const Region* regions;
  uint64_t region_count;
  /// The admissions that each generation leaves to the next, since a kernel parks between most
  /// commands. The engine zeroes them at the start, and before it reuses a region's number.
  Admissions* kept;
};

EXPERTD_HD Region RegionOf(uint64_t reference, const Service& service) {
  return RegionOf(reference, service.regions, service.region_count);
}

/// The shared memory with which a block checks commands.
struct Admission {
  Command rung;
  Admissions last;
  uint32_t fault_claimed;
};

/// Resolves one buffer of `rung` into `admitted`, an earlier command of the same kind. Returns
/// false if the buffer needs the full check of AdmitAnew().
EXPERTD_HD bool TakeBuffer(const Service& service, const Command& rung, int buffer,
                           Admitted& admitted) {
  const uint64_t reference = rung.buffers[buffer];
  const uint64_t earlier = admitted.rung.buffers[buffer];
  const BufferNeed& need = admitted.needs[buffer];
  if (reference == 0 || earlier == 0 || need.bytes == 0) return (reference == 0) == (earlier == 0);
  Region& region = admitted.regions[buffer];
  if ((reference ^ earlier) >> kOffsetBits != 0) {
    region = RegionOf(reference, service);
    admitted.rung.buffers[buffer] = reference;
  }
  const uint64_t offset = reference & kMaxOffset;
  admitted.command.buffers[buffer] = region.address + offset;
  return region.address != 0 && offset + need.bytes <= region.bytes &&
         ((region.address | offset) & (need.alignment - 1)) == 0;
}

/// Admits `rung` if it differs from the last command of its kind only in where its buffers are.
/// Each thread compares a part of the command.
template <class Team>
EXPERTD_HD bool AdmitRepeat(Team& team, const Service& service, const Command& rung,
                            Admitted& admitted) {
  constexpr int kFieldWords = offsetof(Command, buffers) / sizeof(uint64_t);
  bool repeats = admitted.valid;
  ForEach(team, kBuffers + kFieldWords, [&](int i) {
    if (i < kBuffers) {
      repeats &= TakeBuffer(service, rung, i, admitted);
      return;
    }
    repeats &=
        WordOf<uint64_t>(rung, i - kBuffers) == WordOf<uint64_t>(admitted.rung, i - kBuffers);
  });
  return !team.SyncAny(!repeats);
}

/// Checks all of `rung` except its buffers, and refills `admitted`. Every thread returns the same
/// fault. A block barrier must follow.
template <class Team>
EXPERTD_HD Fault AdmitShape(Team& team, const View& view, const Service& service,
                            const Command& rung, Admitted& admitted) {
  if (const Fault fault = CheckFields(rung)) return fault;
  const Geometry geometry = GeometryIfAny(view, rung);
  if (rung.lane != service.lane || ProtocolOf(geometry) != service.protocol) {
    return BadField(Field::kLane, rung.lane);
  }
  if (const Fault fault = CheckRoom(view, rung, geometry)) return fault;
  if (team.thread() == 0) {
    admitted.rung = admitted.command = rung;
    admitted.geometry = geometry;
    admitted.where = geometry.where;
    admitted.round_tokens = geometry.round_tokens;
  }
  // One thread of each warp works, since each buffer takes its own branch and a warp would diverge.
  for (int i = team.warp(); i < kBuffers && team.lane_id() == 0; i += team.warps()) {
    admitted.needs[i] = NeedOf(view, rung, geometry, static_cast<Buffer>(i));
  }
  return {};
}

/// Checks all of state.rung, and returns whether it is admitted.
template <class Team>
EXPERTD_HD bool AdmitAnew(Team& team, const View& view, const Service& service, Admission& state) {
  const Command& rung = state.rung;
  Admitted& admitted = state.last.For(rung);
  if (team.thread() == 0) state.fault_claimed = 0;
  Fault fault = AdmitShape(team, view, service, rung, admitted);
  team.Sync();
  ForEach(team, int{kBuffers}, [&](int i) {
    const auto buffer = static_cast<Buffer>(i);
    const BufferNeed& need = admitted.needs[i];
    uint64_t& value = admitted.command.buffers[i];
    if (!fault) fault = CheckBuffer(need, buffer, value);
    if (fault) return;
    admitted.regions[i] = RegionOf(value, service);
    fault = ResolveBuffer(need, buffer, admitted.regions[i], value);
  });
  if (fault && BlockOr(state.fault_claimed, 1) == 0 && team.block() == 0) {
    const LaneState& lane = view.control(view.rank).lanes[service.lane].state;
    PostFailure(view, {fault, rung.op, service.lane, LoadLaneState(lane).sequence});
  }
  const bool refused = team.SyncAny(static_cast<bool>(fault));
  if (team.thread() == 0) {
    admitted.valid = !refused;
    if (!refused && admitted.geometry.low_latency) {
      admitted.geometry.Finish(view, admitted.command, team.blocks());
    }
  }
  team.Sync();
  return !refused;
}

/// Checks state.rung. Returns it with addresses and its geometry, or null if it is refused.
template <class Team>
EXPERTD_HD Admitted* Admit(Team& team, const View& view, const Service& service, Admission& state) {
  Admitted& admitted = state.last.For(state.rung);
  if (EXPERTD_RARELY(!AdmitRepeat(team, service, state.rung, admitted)) &&
      !AdmitAnew(team, view, service, state)) {
    return nullptr;
  }
  if (service.protocol == kLowLatency || !HasShape(state.rung.op)) return &admitted;
  if (team.thread() == 0) {
    admitted.geometry.where = admitted.where;
    admitted.geometry.round_tokens = admitted.round_tokens;
    admitted.geometry.LendIfInWindow(view, admitted.command);
  }
  team.Sync();
  return &admitted;
}

}  // namespace expertd
