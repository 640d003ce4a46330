// The header that every rank sends to every rank in a step: its Agreement and its sequence number.
//
// Only the closing block posts and checks headers. The other blocks do not wait for its verdict.
// They keep every access within bounds, and stop waiting for a source that it finds to disagree.
#pragma once

#include "kernels/low_latency/sources.h"

namespace expertd::low_latency {

/// Each of these packets has two fields of the Agreement. One more packet has the sequence number.
constexpr int kAgreementPackets = Agreement::kFields / 2;
static_assert(Agreement::kFields % 2 == 0 && kAgreementPackets < InboxLayout::kHeaderPackets);

/// Calls visit(rank, packet) for each packet of each rank's header, across the block.
template <class Context, class Visit>
EXPERTD_HD void ForEachHeaderPacket(Context& c, Visit visit) {
  constexpr uint32_t kEach = InboxLayout::kHeaderPackets;
  ForEachOnLastThreads(c.team, c.ranks() * kEach, [&](uint32_t i) {
    if (i % kEach <= kAgreementPackets && !c.skips(i / kEach)) visit(i / kEach, i % kEach);
  });
}

/// One packet of this rank's header: from Shared::agreement, and in a combine also from `handle`.
template <class Context>
EXPERTD_HD Unit HeaderPacket(const Context& c, const HandleHeader& handle, int packet) {
  constexpr int kOrigin = static_cast<int>(Field::kOrigin);
  static_assert(kOrigin % 2 == 0 && static_cast<int>(Field::kDispatch) == kOrigin + 1);
  const int32_t* fields = c.block.agreement.values + 2 * Min(packet, kAgreementPackets - 1);
  Unit unit = Packet::Make(c.state.step, fields[0], fields[1]);
  if (packet == kAgreementPackets) unit = Packet::Make(c.state.step, c.state.sequence);
  if (c.op() == Op::kCombine && packet == kOrigin / 2) {
    unit = Packet::Make(c.state.step, handle.origin, c.dispatch);
  }
  return unit;
}

template <class Context>
EXPERTD_HD void PostHeaders(Context& c, const HandleHeader& handle) {
  ForEachHeaderPacket(c, [&](int reader, int packet) {
    c.team.Put(c.inbox_to(reader)[packet], HeaderPacket(c, handle, packet));
  });
}

/// Posts a Header with `fault`, and an empty opening. One thread calls this. A rank whose abort
/// word is set posts nothing, since a masked rank must not fail the others.
template <class Context>
EXPERTD_HD void PostFault(Context& c, int reader, const Fault& fault) {
  if (const Revocation revoked = LoadRevocation(c.view)) {
    if (c.is_remote(reader)) c.Fail(revoked.fault());  // This holds back the messages.
    return;
  }
  WriteInboxHeader(c, reader, {}, fault);
  if (!c.is_remote(reader)) PostOpening(c, reader, {});
}

EXPERTD_HD bool AreEqual(const Packet& a, const Packet& b) {
  return a.first() == b.first() && a.second() == b.second();
}

/// Whether two unequal header packets still agree, because one has -1 for Field::kXWeights. A rank
/// with -1 notes its peers' values, since it must fail too if they disagree among themselves.
EXPERTD_HD bool AgreesAnyway(Shared& shared, int packet, Packet ours, Packet theirs) {
  constexpr int kField = static_cast<int>(Field::kXWeights);
  static_assert(kField % 2 == 0);
  const auto own = static_cast<int32_t>(ours.first());
  const auto other = static_cast<int32_t>(theirs.first());
  if (packet != kField / 2 || ours.second() != theirs.second() || (own >= 0 && other >= 0)) {
    return false;
  }
  const uint32_t answer = other < 0 ? 0 : uint32_t{1} << other % 32;
  return PopCount(BlockOr(shared.answers, answer) | answer) <= 1;
}

/// Waits for a packet of a header that has not come soon, or is not equal to `ours`.
template <class Team>
EXPERTD_COLD void CheckHeaderSlowly(Team team, int source, int packet, Packet ours) {
  auto c = ContextOf(team);
  const Packet theirs = AwaitPacketSlowly(team, source, c.inbox_from(source) + packet);
  if (!theirs.is_of(c.state.step) || AreEqual(ours, theirs)) return;
  if (AgreesAnyway(c.block, packet, ours, theirs)) {
    // A send half without tokens could not show that its receive half would ask for weights.
    if (c.op() == Op::kDispatch && c.command.buffers[kOutWeights] != 0 && theirs.first() == 0) {
      c.Fail({Cause::kMismatch, source, static_cast<int>(Field::kWeights), 0, 1});
    }
    return;
  }
  // A receive half that differs from its own send half would fail a step that its peers complete.
  if (source == c.rank()) return FailCorrupt(c, source);
  if (c.masks()) {  // A masked rank may wake and write anything.
    AwaitOpeningSlowly(team, source);
    if (c.lacks(source)) return;
  }
  StoreRelaxed<Scope::kGpu>(c.control().differs[source], c.state.step + 1);
  BlockOr(c.block.trouble, Trouble::kDisagreed);
}

/// CheckHeaders() for a rank of another node, whose packets come all at once. One thread does it,
/// so that few poll the signals.
template <class Context>
EXPERTD_HD void CheckMessageHeader(Context& c, const HandleHeader& handle, int source) {
  const uint64_t began = c.team.Now();
  const uint64_t word = LoadOpening(c, source);
  Opening opening = Opening::In(word);
  if (!IsOpen(c, word)) {
    opening = AwaitOpening(c, source);
    Accumulate(c.view.control(c.rank()).waited_ns[source], c.team.Now() - began);
  }
  if (EXPERTD_RARELY(!opening.has(Form::kPresent))) return;
  Packet theirs[kAgreementPackets + 1];
  Unrolled<kAgreementPackets + 1>(
      [&](int i) { theirs[i] = {c.team.Get(c.inbox_from(source)[i])}; });
  bool equal = true;
  Unrolled<kAgreementPackets + 1>(
      [&](int i) { equal &= AreEqual(theirs[i], {HeaderPacket(c, handle, i)}); });
  EXPERTD_ROLLED
  for (int i = 0; EXPERTD_RARELY(!equal) && i <= kAgreementPackets; ++i) {
    CheckHeaderSlowly(c.team, source, i, {HeaderPacket(c, handle, i)});
  }
}

/// Waits for every rank's header, notes those that disagree, and counts the time that each took.
template <class Context>
EXPERTD_HD void CheckHeaders(Context& c, const HandleHeader& handle) {
  ForEachHeaderPacket(c, [&](int source, int packet) {
    if (c.is_remote(source)) return;
    const Packet ours{HeaderPacket(c, handle, packet)};
    const uint64_t began = c.team.Now();
    Packet theirs;
    int polls = 0;
    const bool came = PollBriefly(c.team, [&] {
      ++polls;
      return (theirs = {c.team.Get(c.inbox_from(source)[packet])}).is_of(c.state.step);
    });
    if (EXPERTD_RARELY(!came || !AreEqual(ours, theirs)))
      CheckHeaderSlowly(c.team, source, packet, ours);
    if (packet == 0 && (polls > 1 || !came) && source != c.rank()) {
      Accumulate(c.view.control(c.rank()).waited_ns[source], c.team.Now() - began);
    }
  });
  if constexpr (kSpansNodes<Context>) {
    ForEach(c.team, c.ranks(), [&](int source) {
      if (c.is_remote(source)) CheckMessageHeader(c, handle, source);
    });
  }
}

}  // namespace expertd::low_latency
