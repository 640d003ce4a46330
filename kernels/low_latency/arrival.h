// How a reader knows that something has arrived, with no flag and no fence behind it.
//
// A packet is a unit with its step's number inside. Any number of threads may read it, and nobody
// clears it. A marked unit is all data. Its place holds zeros until it arrives, and its one reader
// puts the zeros back. So that data never reads as zeros, the first word travels XORed with
// kMarkKey, a NaN that no cast or sum gives. A unit that begins with kMarkKey is escaped: the data
// goes to its twin (the same place in the slot), and after a fence a note goes to the inbox.
#pragma once

#include "kernels/low_latency/across_nodes.h"
#include "kernels/protocol/mask.h"

namespace expertd::low_latency {

/// Reads as NaN both as two BF16 values and as a float, and contains a NaN as four FP8 values.
constexpr uint32_t kMarkKey = 0xffb1ffc5;

struct Packet {
  Unit unit;

  /// The step's tag has 48 bits, never wraps and is never 0. `small` fills the other 16 bits.
  EXPERTD_HD static Unit Make(uint64_t step, uint32_t first, uint32_t second = 0,
                              uint32_t small = 0) {
    const uint64_t tag = step + 1;
    return {{static_cast<uint32_t>(tag), static_cast<uint32_t>(tag >> 32) | small << 16, first,
             second}};
  }
  EXPERTD_HD bool is_of(uint64_t step) const {
    const Unit bare = Make(step, 0);
    return ((unit.words[0] ^ bare.words[0]) | ((unit.words[1] & 0xffff) ^ bare.words[1])) == 0;
  }
  EXPERTD_HD uint32_t small() const { return unit.words[1] >> 16; }
  EXPERTD_HD uint32_t first() const { return unit.words[2]; }
  EXPERTD_HD uint32_t second() const { return unit.words[3]; }
};

/// Whether `source` will send nothing more that this step can use: the group is broken, or the
/// source is masked, has a fault, disagrees, is failing the step, or runs it by the other protocol.
template <class Context>
EXPERTD_HD bool IsLeaving(const Context& c, int source) {
  const uint64_t step = c.state.step;
  const uint64_t flag = LoadRelaxed(c.flag(source));
  const uint64_t opening = LoadRelaxed(c.opening(source));
  const uint64_t weights = LoadRelaxed(c.control().weight_flags[source]);
  const uint64_t differs = LoadRelaxed<Scope::kGpu>(c.control().differs[source]);
  const uint64_t revocation = LoadRelaxed(c.view.control(c.rank()).revocation);
  if constexpr (kSpansNodes<Context>) {
    if (!c.is_remote(source) && HasSignalled(c, source)) return true;
  }
  return flag >= FlagAfter(step) || opening == Opening::WordOf(step) ||
         Max(weights, differs) > step || revocation != 0;
}

/// Notes why nothing has come from `source`. `given_up` is how the wait has ended.
template <class Team>
EXPERTD_COLD void NoteAbsence(Team team, int source, Revocation given_up) {
  auto c = ContextOf(team);
  if (const Revocation revoked = LoadRevocation(c.view)) {
    return c.Fail((given_up ? given_up : revoked).fault());
  }
  if (given_up) StoreRelaxed(c.flag(source), kMaskedFlag);
  if (LoadRelaxed(c.flag(source)) < kMaskedFlag) {
    BlockOr(c.block.trouble, Trouble::kDisagreed);
  } else if (LoadRelaxed(c.control().openings[1 - c.parity()][source]) < kMaskedFlag) {
    // MaskSource() has not yet run, so some block may have counted the source.
    BlockOr(c.block.trouble, Trouble::kDropped);
  }
}

/// Notes routing of `rank` that is out of range. That breaks the group, unless the step fails for a
/// reason that explains it.
template <class Context>
EXPERTD_HD void NoteUnsound(Context& c, int rank) {
  StoreAlike(c.block.unsound, rank + 1);
}

/// Waits until came(), and returns true. Returns false if the source will not send, after noting
/// any fault or Trouble in the block.
template <class Context, class Came>
EXPERTD_HD bool AwaitSource(Context& c, int source, Came came) {
  constexpr uint32_t kPollsOfLook = 64;
  bool here = false;
  uint32_t polls = 0;
  const Revocation given_up = Await(
      c.team, c.view, c.command.lane, source,
      [&] { return (here = came()) || (polls++ % kPollsOfLook == 0 && IsLeaving(c, source)); },
      c.closes() ? Waiter::kLeads : Waiter::kFollows);
  if (!EXPERTD_RARELY(!here)) return true;
  // The data may have been sent just before the flag that ended the wait, so look once more.
  LoadAcquire(c.flag(source));
  LoadAcquire(c.control().weight_flags[source]);
  if (!given_up && came()) return true;
  NoteAbsence(c.team, source, given_up);
  return false;
}

template <class Team>
EXPERTD_COLD Packet AwaitPacketSlowly(Team team, int source, const Unit* at) {
  auto c = ContextOf(team);
  Packet packet{};
  const auto came = [&] { return (packet = {team.Get(*at)}).is_of(c.state.step); };
  return AwaitSource(c, source, came) ? packet : Packet{};
}

/// Returns the packet at `at`, or zeros if it never comes.
template <class Context>
EXPERTD_HD Packet AwaitPacket(Context& c, int source, const Unit* at) {
  Packet packet;
  const auto came = [&] { return (packet = {c.team.Get(*at)}).is_of(c.state.step); };
  return EXPERTD_RARELY(!PollBriefly(c.team, came)) ? AwaitPacketSlowly(c.team, source, at)
                                                    : packet;
}

template <class Team>
EXPERTD_COLD void PutEscaped(Team team, Unit* at, Unit unit) {
  auto c = ContextOf(team);
  team.Put(at[c.to_twin(c.rank())], unit);
  team.FenceUnits();
  team.Put(*at, {{0, 1}});
}

/// Sends a unit that a cast or a sum has given, and which therefore does not begin with the key.
/// `key` is kMarkKey if the unit is marked, and otherwise 0.
template <class Context>
EXPERTD_HD void PutComputed(Context& c, Unit* at, Unit unit, uint32_t key) {
  unit.words[0] ^= key;
  c.team.Put(*at, unit);
}

/// Sends a unit whose bits must arrive as they are.
template <class Context>
EXPERTD_HD void PutOpaque(Context& c, Unit* at, Unit unit, uint32_t key) {
  if (EXPERTD_RARELY(unit.words[0] == kMarkKey && key != 0)) return PutEscaped(c.team, at, unit);
  PutComputed(c, at, unit, key);
}

/// Sends BF16 values that will be added up, for which one NaN is as good as another.
template <class Context>
EXPERTD_HD void PutTerm(Context& c, Unit* at, Unit unit, uint32_t key) {
  if (unit.words[0] == kMarkKey) unit.words[0] = kNanAsBf16OrFloat;
  PutComputed(c, at, unit, key);
}

/// Whether a load of a marked unit has yet to give its data.
EXPERTD_HD bool IsPending(const Unit& loaded) { return loaded.words[0] == 0; }

/// Waits for the marked unit at `at`, or for the note that it was escaped, and returns what came.
/// Returns zeros if neither ever comes.
template <class Team>
EXPERTD_COLD Unit AwaitMarkedSlowly(Team team, int source, const Unit* at) {
  auto c = ContextOf(team);
  Unit unit{};
  AwaitSource(c, source, [&] {
    unit = team.Get(*at);
    return (unit.words[0] | unit.words[1]) != 0;
  });
  return unit;
}

/// Empties the place of a marked unit whose data has been taken. Under the policy `mask` it keeps
/// the data in the slot, in case another source dies halfway and the step is received again.
template <class Context>
EXPERTD_HD void Release(Context& c, int source, Unit* at, Unit unit) {
  c.team.Put(*at, {});
  if (EXPERTD_RARELY(c.masks())) c.team.Put(at[c.to_twin(source)], unit);
}

/// Up to kCount units of a row, a piece apart.
template <int kCount>
struct Run {
  /// How many units the row has from the first of these on.
  int left;
  Unit units[kCount];

  /// Calls visit(offset, unit).
  template <class Visit>
  EXPERTD_HD void ForEach(Visit visit) {
    Unrolled<kCount>([&](int i) {
      if (i * kPieceUnits < left) visit(i * kPieceUnits, units[i]);
    });
  }

  /// Whether any marked unit has yet to come.
  EXPERTD_HD bool pending() const {
    bool any = false;
    Unrolled<kCount>([&](int i) { any |= i * kPieceUnits < left && IsPending(units[i]); });
    return any;
  }
};

/// Waits for a run's marked units, which are late or escaped, and moves their data to their twins
/// in the slot. `left` is as in Run. Returns the first twin.
template <class Team>
EXPERTD_COLD Unit* SettleInSlot(Team team, int source, Unit* at, int left) {
  auto c = ContextOf(team);
  Unit* const twin = at + c.to_twin(source);
  if (c.masks()) BlockOr(c.block.trouble, Trouble::kReadSlot);
  EXPERTD_ROLLED
  for (int offset = 0; offset < left; offset += kPieceUnits) {
    Unit unit = AwaitMarkedSlowly(team, source, at + offset);
    if (!IsPending(unit)) PutComputed(c, twin + offset, unit, kMarkKey);
    team.Put(at[offset], {});
  }
  team.FenceUnits();
  return twin;
}

}  // namespace expertd::low_latency
