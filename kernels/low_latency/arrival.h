// How a reader knows that something has arrived, with no flag and no fence behind it.
//
// A packet is a unit with the number of its step inside. Any number of threads may read it, and
// nobody clears it. A marked unit is all data. Its place holds zeros until it arrives, and its one
// reader puts the zeros back. So that data never reads as zeros, the first word travels XORed with
// a NaN that no cast or sum gives. A unit which begins with that very word is escaped: it goes to
// its twin place in the slot, and behind a fence a note goes to its own.
#pragma once

#include "kernels/low_latency/context.h"
#include "kernels/protocol/mask.h"

namespace expertd::low_latency {

/// A NaN as two BF16 values and as a float, and with a NaN in it as FP8.
constexpr uint32_t kMarkKey = 0xffb1ffc5;

struct Packet {
  Unit unit;

  /// The tag has 48 bits, which never wrap, and is never 0. `small` has the other 16.
  EXPERTD_HD static Unit Make(uint64_t step, uint32_t first, uint32_t second = 0, uint32_t small = 0) {
    const uint64_t tag = step + 1;
    return {{static_cast<uint32_t>(tag), static_cast<uint32_t>(tag >> 32) | small << 16, first, second}};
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
/// source is masked, disagrees, is failing the step, or runs it by the other protocol.
EXPERTD_HD bool IsLeaving(const Step& step, int source) {
  const uint64_t flag = LoadRelaxed(step.flag(source));
  const uint64_t weights = LoadRelaxed(step.control().weight_flags[source]);
  const uint64_t differs = LoadRelaxed<Scope::kGpu>(step.control().differs[source]);
  const uint64_t revocation = LoadRelaxed(step.view.control(step.view.rank).revocation);
  return flag >= FlagAfter(step.number) || Max(weights, differs) > step.number || revocation != 0;
}

/// Notes why nothing has come from `source`. `given_up` is how the wait has ended.
EXPERTD_COLD void NoteAbsence(Step step, int source, Revocation given_up) {
  if (const Revocation revoked = LoadRevocation(step.view)) {
    return KeepFirstFault(step.shared, (given_up ? given_up : revoked).fault());
  }
  if (given_up) StoreRelaxed(step.flag(source), kMaskedFlag);
  if (LoadRelaxed(step.flag(source)) < kMaskedFlag) {
    BlockOr(step.shared.trouble, Trouble::kDisagreed);
  } else if (LoadRelaxed(step.control().flags[(step.number + 1) % kDepth][source]) < kMaskedFlag) {
    // MaskSource() has not yet run, so some block may have counted the source.
    BlockOr(step.shared.trouble, Trouble::kDropped);
  }
}

/// Notes routing of `source` that is out of range. That breaks the group, unless the step fails for a
/// reason that explains it.
EXPERTD_COLD void NoteUnsound(Step step, int source) {
  StoreRelaxed<Scope::kGpu>(step.control().unsound, source);
  BlockOr(step.shared.trouble, Trouble::kUnsound);
}

/// Waits until came(), and returns whether it has. If not, the block has a fault or a Trouble.
template <class Team, class Came>
EXPERTD_HD bool AwaitSource(Team& team, const Step& step, int source, Came came) {
  constexpr uint32_t kPollsOfLook = 64;
  bool here = false;
  uint32_t polls = 0;
  const Revocation given_up = Await(
      team, step.view, step.lane, source,
      [&] { return (here = came()) || (polls++ % kPollsOfLook == 3 && IsLeaving(step, source)); },
      step.waiter);
  if (!EXPERTD_RARELY(!here)) return true;
  // The source may have sent it just before the flag that has ended the wait.
  LoadAcquire(step.flag(source));
  LoadAcquire(step.control().weight_flags[source]);
  if (!given_up && came()) return true;
  NoteAbsence(step, source, given_up);
  return false;
}

/// Calls again() until came(), for as long as data takes that is already on its way, and returns
/// came(). A rank that has been masked is not worth that.
template <class Context, class Came, class Again>
EXPERTD_HD bool PollBriefly(Context& c, int source, Came came, Again again) {
  if (!EXPERTD_RARELY(!came())) return true;
  EXPERTD_ROLLED
  for (int polls = 0; polls < c.team.kQuickPolls; ++polls) {
    if (polls == 2 && c.skips(source)) break;
    again();
    if (came()) return true;
  }
  return false;
}

template <class Team>
EXPERTD_COLD Packet AwaitPacketSlowly(Team team, Step step, int source, const Unit* at) {
  Packet packet{};
  const auto came = [&] { return (packet = {team.Get(*at)}).is_of(step.number); };
  return AwaitSource(team, step, source, came) ? packet : Packet{};
}

/// Returns the packet at `at`, of which `loaded` is an earlier load, or zeros if it never comes.
template <class Context>
EXPERTD_HD Packet AwaitPacket(Context& c, int source, const Unit* at, Unit loaded) {
  Packet packet{loaded};
  const bool came = PollBriefly(
      c, source, [&] { return packet.is_of(c.state.step); }, [&] { packet = {c.team.Get(*at)}; });
  return EXPERTD_RARELY(!came) ? AwaitPacketSlowly(c.team, c.step(), source, at) : packet;
}

template <class Context>
EXPERTD_HD Packet AwaitPacket(Context& c, int source, const Unit* at) {
  return AwaitPacket(c, source, at, c.team.Get(*at));
}

/// Warps share out the work by the openings, so all blocks must count a source or none. That is why
/// an opening is a word that is only ever raised: a reader can mask it by compare-and-swap, where a
/// late store would overwrite a packet.
template <class Team>
EXPERTD_COLD Opening AwaitOpeningSlowly(Team team, Step step, int source) {
  const uint64_t least = Opening::WordOf(step.number);
  uint64_t word = 0;
  if (!AwaitSource(team, step, source,
                   [&] { return (word = LoadRelaxed(step.opening(source))) >= least; })) {
    if (LoadRelaxed(step.flag(source)) >= kMaskedFlag) MaskUnlessRaised(step.opening(source), least);
    word = LoadRelaxed(step.opening(source));
  }
  if (word - least < 1 << Opening::kBits) return {static_cast<uint32_t>(word - least)};
  if (word > least && word < kMaskedFlag) {  // The source is steps ahead, and so has lost count.
    const Revocation corrupt = Revocation::For(Cause::kCorrupt, source, step.view.rank);
    KeepFirstFault(step.shared, Revoke(step.view, corrupt).fault());
  }
  return {};
}

template <class Context>
EXPERTD_HD Opening AwaitOpening(Context& c, int source) {
  const uint64_t& at = c.control().openings[c.parity()][source];
  uint64_t word = LoadRelaxed(at);
  const bool came = PollBriefly(
      c, source, [&] { return word >> Opening::kBits == c.state.step + 1; },
      [&] { word = LoadRelaxed(at); });
  if (EXPERTD_RARELY(!came)) {
    return word >= kMaskedFlag ? Opening{} : AwaitOpeningSlowly(c.team, c.step(), source);
  }
  return {static_cast<uint32_t>(word) & BitsBelow(Opening::kBits)};
}

template <class Context>
EXPERTD_HD void PostOpening(Context& c, int reader, Opening opening) {
  RaiseRelaxed(c.lane(reader).openings[c.parity()][c.rank()],
               Opening::WordOf(c.state.step) + opening.bits);
}

/// Waits for the rows that `source` has put into a slot.
template <class Team>
EXPERTD_COLD void AwaitRowsFlag(Team team, Step step, int source) {
  if (step.view.layout.masks()) BlockOr(step.shared.trouble, Trouble::kReadSlot);
  uint64_t flag = 0;
  const auto came = [&] {
    return (flag = LoadAcquire(step.flag(source))) >= FlagAfterRows(step.number);
  };
  if (AwaitSource(team, step, source, came) && flag >= kMaskedFlag) NoteAbsence(step, source, {});
}

/// The same for a source of any Form.
template <class Context>
EXPERTD_HD void AwaitRowsFlag(Context& c, int source, Opening opening) {
  if (!EXPERTD_RARELY((opening.bits & (Form::kPresent | Form::kMarked)) == Form::kPresent)) return;
  AwaitRowsFlag(c.team, c.step(), source);
}

template <class Team>
EXPERTD_COLD void PutEscaped(Team team, Unit* at, Unit* twin, Unit unit) {
  team.Put(*twin, unit);
  team.FenceUnits();
  team.Put(*at, {{0, 1}});
}

/// Sends a unit of a row whose bits must arrive as they are. `key` is kMarkKey if it is marked, and
/// otherwise 0.
template <class Context>
EXPERTD_HD void PutOpaque(Context& c, Unit* at, Unit unit, uint32_t key) {
  if (EXPERTD_RARELY(unit.words[0] == kMarkKey) && key != 0) {
    return PutEscaped(c.team, at, at + c.to_twin(c.rank()), unit);
  }
  unit.words[0] ^= key;
  c.team.Put(*at, unit);
}

/// Sends a unit that a cast or a sum has given, and which therefore does not begin with the key.
template <class Context>
EXPERTD_HD void PutComputed(Context& c, Unit* at, Unit unit, uint32_t key) {
  unit.words[0] ^= key;
  c.team.Put(*at, unit);
}

/// Sends BF16 values that will be added up, for which one NaN is as good as another.
template <class Context>
EXPERTD_HD void PutTerm(Context& c, Unit* at, Unit unit, uint32_t key) {
  if (unit.words[0] == kMarkKey) unit.words[0] = kNanAsBf16OrFloat;
  PutComputed(c, at, unit, key);
}

/// Whether a load of a marked unit has yet to give its data.
EXPERTD_HD bool IsPending(const Unit& loaded) { return loaded.words[0] == 0; }

/// Returns the unit as a load would give it if it were not escaped, or any bits if it never comes.
template <class Team>
EXPERTD_COLD Unit AwaitMarkedSlowly(Team team, Step step, int source, Unit* at, int64_t to_twin) {
  Unit unit{};
  const bool came = AwaitSource(team, step, source, [&] {
    unit = team.Get(*at);
    return (unit.words[0] | unit.words[1]) != 0;
  });
  if (!came || !IsPending(unit)) return unit;
  if (step.view.layout.masks()) BlockOr(step.shared.trouble, Trouble::kReadSlot);
  team.FenceUnits();
  unit = team.Get(at[to_twin]);
  unit.words[0] ^= kMarkKey;
  return unit;
}

/// Up to kCount units of a row from one source, a piece apart.
template <int kCount>
struct Run {
  Unit* at;
  /// How many units the row has from `at` on.
  int left;
  Unit units[kCount];

  template <class Visit>
  EXPERTD_HD void ForEach(Visit visit) {
    Unrolled<kCount>([&](int i) {
      if (i * kPieceUnits < left) visit(i * kPieceUnits, units[i]);
    });
  }

  template <class Context>
  EXPERTD_HD void Load(Context& c) {
    Unrolled<kCount>([&](int i) {
      units[i] = i * kPieceUnits < left ? c.team.Get(at[i * kPieceUnits]) : Unit{{1}};
    });
  }

  // The rest is for marked units, after Load().

  EXPERTD_HD bool pending() const {
    bool any = false;
    Unrolled<kCount>([&](int i) { any |= IsPending(units[i]); });
    return any;
  }

  template <class Context>
  EXPERTD_HD void AwaitSlowly(Context& c, int source) {
    ForEach([&](int offset, Unit& unit) {
      if (!IsPending(unit)) return;
      unit = AwaitMarkedSlowly(c.team, c.step(), source, at + offset, c.to_twin(source));
    });
  }

  /// Turns units that have arrived into their data, and at their `last` use empties their places.
  /// Under the policy `mask` it keeps the data in the slot, in case another source dies halfway and
  /// the step is received again.
  template <class Context>
  EXPERTD_HD void Open(Context& c, int source, bool last) {
    Unrolled<kCount>([&](int i) { units[i].words[0] ^= kMarkKey; });
    if (!last) return;
    ForEach([&](int offset, Unit&) { c.team.Put(at[offset], {}); });
    if (!EXPERTD_RARELY(c.masks())) return;
    Unit* const twin = at + c.to_twin(source);
    ForEach([&](int offset, Unit& unit) { c.team.Put(twin[offset], unit); });
  }

  template <class Context>
  EXPERTD_HD void Take(Context& c, int source) {
    const bool came = PollBriefly(c, source, [&] { return !pending(); }, [&] { Load(c); });
    if (EXPERTD_RARELY(!came)) AwaitSlowly(c, source);
    Open(c, source, true);
  }
};

}  // namespace expertd::low_latency
