// How a persistent kernel checks a command that a worker has rung.
#pragma once

#include <cstring>

#include "kernels/protocol/check.h"
#include "kernels/protocol/run.h"

namespace expertd {

/// A command that has passed the checks. A worker repeats its shapes, so the next command of the
/// same kind usually needs only its buffers checked.
struct Admitted {
  bool valid;
  /// For the kernel's own choice among its forms. It is 0 for a new shape.
  int32_t form;
  Command rung;
  /// With addresses.
  Command command;
  Geometry geometry;
  /// What that had before any rows were lent.
  Where where;
  int32_t round_tokens;
  BufferNeed needs[kBuffers];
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
  /// Entries change while the kernel runs, but none that a rung command names.
  const Region* regions;
  uint64_t region_count;
  /// What each generation leaves to the next, since a kernel parks between most commands of a
  /// model. The engine zeroes it before the first, and before it gives a region's number again.
  Admissions* kept;
};

/// The shared memory with which a block checks commands.
struct Admission {
  Command rung;
  Admissions last;
  uint32_t fault_claimed;
};

/// Whether `rung` differs from `earlier` in more than where its buffers are. Each thread looks at a
/// part of it.
template <class Team>
EXPERTD_HD bool DiffersInShape(Team& team, const Command& rung, const Command& earlier) {
  constexpr int kFieldWords = offsetof(Command, buffers) / sizeof(uint64_t);
  bool differs = false;
  ForEach(team, kFieldWords + kBuffers, [&](int i) {
    uint64_t words[2];
    memcpy(&words[0], reinterpret_cast<const std::byte*>(&rung) + i * sizeof(uint64_t),
           sizeof(uint64_t));
    memcpy(&words[1], reinterpret_cast<const std::byte*>(&earlier) + i * sizeof(uint64_t),
           sizeof(uint64_t));
    differs |= i < kFieldWords ? words[0] != words[1] : (words[0] == 0) != (words[1] == 0);
  });
  return differs;
}

/// Checks all of `rung` but where its buffers are, and starts `admitted` anew. Every thread returns
/// the same.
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
    admitted.form = 0;
    admitted.rung = admitted.command = rung;
    admitted.geometry = geometry;
    admitted.where = geometry.where;
    admitted.round_tokens = geometry.round_tokens;
  }
  // One lane of each warp, since each buffer takes a branch of its own.
  for (int i = team.warp(); i < kBuffers && team.lane() == 0; i += team.warps()) {
    admitted.needs[i] = NeedOf(view, rung, geometry, static_cast<Buffer>(i));
  }
  team.Sync();
  return {};
}

/// Checks state.rung. Returns it with addresses and its geometry, or null if it is refused.
template <class Team>
EXPERTD_HD Admitted* Admit(Team& team, const View& view, const Service& service, Admission& state) {
  const Command& rung = state.rung;
  Admitted& admitted = state.last.For(rung);
  if (team.thread() == 0) state.fault_claimed = 0;
  const bool anew = team.SyncAny(!admitted.valid || DiffersInShape(team, rung, admitted.rung));
  Fault fault;
  if (EXPERTD_RARELY(anew)) fault = AdmitShape(team, view, service, rung, admitted);
  ForEach(team, int{kBuffers}, [&](int i) {
    uint64_t value = rung.buffers[i];
    if (fault || (!anew && value == admitted.rung.buffers[i])) return;
    const auto buffer = static_cast<Buffer>(i);
    admitted.rung.buffers[i] = value;
    fault = CheckBuffer(admitted.needs[i], buffer, value);
    if (!fault)
      fault =
          ResolveBuffer(admitted.needs[i], buffer, service.regions, service.region_count, value);
    admitted.command.buffers[i] = value;
  });
  if (EXPERTD_RARELY(fault) && BlockOr(state.fault_claimed, 1) == 0 && team.block() == 0) {
    const LaneState& lane = view.control(view.rank).lanes[service.lane].state;
    PostFailure(view, {fault, rung.op, service.lane, LoadLaneState(lane).sequence});
  }
  const bool refused = team.SyncAny(static_cast<bool>(fault));
  if (team.thread() == 0) admitted.valid = !refused;
  if (refused) return nullptr;
  if ((admitted.geometry.low_latency && !anew) || !HasShape(rung.op)) return &admitted;
  if (team.thread() == 0) {
    admitted.geometry.where = admitted.where;
    admitted.geometry.round_tokens = admitted.round_tokens;
    admitted.geometry.Finish(view, admitted.command, team.blocks());
  }
  team.Sync();
  return &admitted;
}

}  // namespace expertd
