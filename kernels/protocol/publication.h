// One step of an operation: every rank publishes to every rank, then waits for them all.
#pragma once

#include "kernels/protocol/mask.h"

namespace expertd {

/// Whether a combine carries `x_weights` back: 0 if not, 1 if summed, and 2 if picked. A rank with
/// neither rows nor tokens has no buffers to tell by, and returns -1, which agrees with any value.
template <class Context>
EXPERTD_HD int32_t CarriesWeights(const Context& c) {
  if (c.command.tokens == 0 && c.command.capacity == 0) return -1;
  if (c.command.buffers[kXWeights] == 0 && c.command.buffers[kOutWeights] == 0) return 0;
  return c.by_token() && c.command.whole_weights != 0 ? 2 : 1;
}

/// 1 if a dispatch wants its peers' weights, 0 if it has tokens but no weights, and otherwise -1,
/// which agrees with both. A send half may lack its outputs, so it counts as wanting weights if it
/// gives them. A low-latency receive half repeats its send half's answer.
template <class Context>
EXPERTD_HD int32_t WantsWeights(const Context& c) {
  const bool has_outputs = c.receives() && (c.sends() || !c.geometry.low_latency);
  if ((has_outputs ? c.command.buffers[kOutWeights] : c.command.buffers[kWeights]) != 0) return 1;
  return c.command.tokens != 0 && c.command.buffers[kWeights] == 0 ? 0 : -1;
}

template <class Context>
EXPERTD_HD Agreement AgreementOf(const Context& c) {
  const auto op = static_cast<int32_t>(c.op());
  if (!HasShape(c.op())) return {{op}};
  const Shape& shape = c.shape();
  const bool combine = c.op() == Op::kCombine;
  // A combine has no format, and the order of its sums takes that place.
  const int32_t format =
      combine ? static_cast<int32_t>(SumOrderOf(c)) : static_cast<int32_t>(shape.format);
  const int32_t origin = c.dispatch > 0 ? InHandle<HandleHeader>(c, 0)->origin : -1;
  const int32_t weights = ByExpert(c) || c.op() == Op::kCount ? 0
                          : combine                           ? CarriesWeights(c)
                                                              : WantsWeights(c);
  return {{op, static_cast<int32_t>(shape.layout), format, shape.hidden, shape.experts, shape.topk,
           shape.max_tokens, c.geometry.scale_words, origin, c.dispatch, weights, c.command.tag}};
}

/// Shares out per-peer tasks among the blocks, and calls visit(task) for this block's share. The
/// last blocks go first, since the first blocks move the rows of a small batch.
template <class Context, class Visit>
EXPERTD_HD void ForEachOwnPeer(Context& c, int tasks, Visit visit) {
  const int blocks = c.team.blocks();
  EXPERTD_ROLLED
  for (int task = blocks - 1 - c.team.block(); task < tasks; task += blocks) visit(task);
}

/// The value of Header::step. It includes the sequence number, so that ranks which disagree on
/// either count never take each other's rows.
template <class Context>
EXPERTD_HD uint64_t Stamp(const Context& c) {
  return c.state.step + (c.state.sequence << 32);
}

/// One thread calls this for each reader.
template <class Context>
EXPERTD_HD void WriteHeader(Context& c, int reader, const Extent& extent, const Fault& fault) {
  *At<Header>(c.slot_to(reader), 0) = {Stamp(c), AgreementOf(c), extent, fault};
}

/// Counts this warp in `published`, as one of `parts` that have finished their stores. The last
/// part calls raise(reader) for every rank, so each word takes one remote write whatever the grid's
/// size. raise() must use release order, so that a reader that sees the word sees all the stores.
template <class Context, class Raise>
EXPERTD_HD void AnnounceIfLast(Context& c, uint64_t& published, int parts, Raise raise) {
  auto& team = c.team;
  const bool last = parts == 1 || team.OnOneLane([&] {
    const bool all =
        AddAcquireRelease<Scope::kGpu>(published, 1) + 1 == static_cast<uint64_t>(parts);
    if (all) StoreRelaxed<Scope::kGpu>(published, 0);
    return all ? 1 : 0;
  }) != 0;
  team.SyncWarp();
  EXPERTD_ROLLED
  for (int reader = team.lane_id(); last && reader < c.ranks(); reader += team.warp_size())
    raise(reader);
}

/// AnnounceIfLast() with whole blocks as the parts, at the end of a step's stores.
template <class Context, class Raise>
EXPERTD_HD void AnnounceOnce(Context& c, Raise raise) {
  auto& team = c.team;
  team.DrainRows();
  team.Sync();
  // The last warp announces, since a release takes microseconds and the first warps move the rows
  // of a small batch.
  if (team.warp() != team.warps() - 1) return;
  AnnounceIfLast(c, c.lane(c.rank()).published[0], team.blocks(), raise);
}

template <class Context>
EXPERTD_HD void RaiseFlagsTo(Context& c, uint64_t value) {
  AnnounceOnce(c, [&](int reader) {
    c.team.Announce(c.lane(reader).flags[c.state.step % kDepth][c.rank()], value);
  });
}

/// Tells the hosts how far this rank is. One thread of the grid calls it.
template <class Context>
EXPERTD_HD void PostProgress(const Context& c) {
  StoreRelaxed(c.view.board->lanes[c.command.lane].posted, PackProgress(c.op(), c.state.sequence));
}

/// Completes the rank's publication: a reader that sees its flag sees headers, routing and rows.
template <class Context>
EXPERTD_HD void RaiseFlags(Context& c) {
  RaiseFlagsTo(c, FlagAfter(c.state.step));
  // This follows the flags, or their release would wait for this store to cross PCIe.
  if (c.team.thread() == c.team.threads() - 1 && c.team.block() == 0) PostProgress(c);
}

template <class Context>
EXPERTD_HD bool HasPublished(const Context& c, int source) {
  return LoadAcquire(c.flag_from(source)) >= FlagAfter(c.state.step);
}

/// Waits until done(peer) for every rank that is not masked. Returns false, for the whole block, if
/// any thread gave up.
template <class Context, class Done>
EXPERTD_HD bool AwaitRanks(Context& c, Done done) {
  Revocation given_up;
  ForEachOnLastThreads(c.team, c.ranks(), [&](int peer) {
    if (given_up) return;
    given_up = Await(c.team, c.view, c.command.lane, peer, [&] { return done(peer); });
    if (EXPERTD_RARELY(given_up))
      given_up = MaskIfGone(c.view, c.command.lane, c.state.step, peer, given_up);
  });
  if (given_up) c.Fail(given_up.fault());
  return !c.team.SyncAny(static_cast<bool>(given_up));
}

/// Breaks the group over routing of `rank`'s that points outside its bounds.
template <class Context>
EXPERTD_HD void FailCorrupt(Context& c, int rank) {
  c.Fail(Revoke(c.view, Revocation::For(Cause::kCorrupt, rank, c.rank())).fault());
}

/// The fault that `header` reports, or its first mismatch. A negative field agrees with any value.
EXPERTD_COLD Fault ExplainDifference(Agreement ours, int source, const Header& header) {
  if (header.fault) return header.fault;
  constexpr int kOp = static_cast<int>(Field::kOp);
  constexpr int kMax = static_cast<int>(Field::kMaxTokens);
  const int32_t* theirs = header.agreement.values;
  const auto op = static_cast<Op>(ours.values[kOp]);
  const auto their_op = static_cast<Op>(theirs[kOp]);
  // If one rank counts while another dispatches, different sizes may be the cause, so report those
  // first. Only in the expert layout is a count sure to have all the sizes of its dispatch.
  const bool counts_alone = Min(op, their_op) == Op::kCount && Max(op, their_op) == Op::kDispatch;
  const bool by_expert =
      static_cast<Layout>(ours.values[static_cast<int>(Field::kLayout)]) == Layout::kExpert;
  int first = 0;
  EXPERTD_ROLLED
  for (int i = kMax; counts_alone && i >= (by_expert ? static_cast<int>(Field::kHidden) : kMax);
       --i) {
    if (theirs[i] != ours.values[i]) first = i;
  }
  EXPERTD_ROLLED
  for (int i = first; i < Agreement::kFields; ++i) {
    if (theirs[i] == ours.values[i] || theirs[i] < 0 || ours.values[i] < 0) continue;
    auto field = static_cast<Field>(i);
    if (field == Field::kFormat && op == Op::kCombine) field = Field::kSum;
    if (field == Field::kXWeights && op != Op::kCombine) field = Field::kWeights;
    return {Cause::kMismatch, source, static_cast<int>(field), theirs[i], ours.values[i]};
  }
  return {};
}

/// An overflow fails only the rank that overflows. If that rank's next operation differs from its
/// peers', it has skipped an operation, and its later calls would pair with the wrong ones. This
/// breaks the group in that case, and otherwise returns `fault`.
EXPERTD_COLD Fault BreakIfOutOfStep(const View& view, int lane, uint64_t sequence, Fault fault) {
  const uint64_t& after_overflow = view.control(view.rank).lanes[lane].after_overflow;
  if (fault.cause != Cause::kMismatch || static_cast<Field>(fault.subject) != Field::kOp ||
      LoadRelaxed<Scope::kGpu>(after_overflow) != sequence + 1) {
    return fault;
  }
  return Revoke(view, Revocation::For(Cause::kOutOfStep, view.rank, view.rank)).fault();
}

/// What a header says is wrong with the operation. All ranks see the same headers, so they all find
/// a fault or none does.
template <class Context>
EXPERTD_HD Fault FaultInHeader(const Context& c, int source, const Header& header) {
  Agreement ours = AgreementOf(c);
  // A rank whose own value is -1 adopts a peer's, so that it too notices if its peers disagree.
  constexpr int kCarries = static_cast<int>(Field::kXWeights);
  EXPERTD_ROLLED
  for (int peer = 0; EXPERTD_RARELY(ours.values[kCarries] < 0) && peer < c.ranks(); ++peer) {
    if (c.lacks(peer)) continue;
    ours.values[kCarries] = At<Header>(c.slot_from(peer), 0)->agreement.values[kCarries];
  }
  auto differences = static_cast<int32_t>(header.fault.cause);
  EXPERTD_UNROLL
  for (int field = 0; field < Agreement::kFields; ++field) {
    differences |= header.agreement.values[field] ^ ours.values[field];
  }
  if (differences == 0) return {};
  return BreakIfOutOfStep(c.view, c.command.lane, c.state.sequence,
                          ExplainDifference(ours, source, header));
}

/// Whether `count` things of `bytes` each, `stride` apart, lie within a window.
EXPERTD_HD bool InWindow(const View& view, uint64_t offset, int64_t count, int64_t stride,
                         uint64_t bytes) {
  return count == 0 || (InRange(stride, 4 * kMaxStride + 1) && offset < view.window_bytes &&
                        offset + (count - 1) * stride + bytes <= view.window_bytes);
}

/// Zeroes the marked rows that `source` has sent in a failed step, across the grid. The source's
/// flag has been seen, so no row is still in flight.
template <class Context>
EXPERTD_HD void ClearMarkedRows(Context& c, int source) {
  const WindowLayout& layout = c.view.layout;
  Unit* units =
      At<Unit>(c.view.window(c.rank()),
               layout.inbox_offset(c.command.lane, c.state.step, source) + layout.packet_bytes());
  const auto count = static_cast<int>(layout.marked_bytes() / sizeof(Unit));
  const int threads = c.team.blocks() * c.team.threads();
  EXPERTD_ROLLED
  for (int i = c.team.block() * c.team.threads() + c.team.thread(); i < count; i += threads) {
    StoreUnit(units[i], {});
  }
}

/// Waits for every rank's publication. Returns whether the whole block has seen that.
template <class Context>
EXPERTD_HD bool AwaitPublications(Context& c) {
  c.heard_all = AwaitRanks(c, [&](int source) { return HasPublished(c, source); });
  ReportMissing(c);
  return c.heard_all;
}

/// Once every header has come, copies each extent to block.sources, with zeros for a missing rank.
/// Calls meanwhile() while the headers load, and sound(source, extent) to check each extent's
/// bounds. Returns, alike for the whole block, whether the step can go on.
template <class Context, class Meanwhile, class Sound>
EXPERTD_HD bool ReadHeaders(Context& c, Meanwhile meanwhile, Sound sound) {
  c.team.FenceRows();
  bool bad = false;
  int unsound = -1;
  // One warp checks the agreements, and another the extents. A fault in a header takes precedence
  // over its extent.
  const int kinds = c.team.warps() >= 2 ? 2 : 1;
  const int kind = c.team.warps() - 1 - c.team.warp();
  bool zero_copy = false;
  EXPERTD_ROLLED
  for (int source = c.team.lane_id(); kind < kinds && source < c.ranks();
       source += c.team.warp_size()) {
    const Header& header = *At<Header>(c.slot_from(source), 0);
    if (c.lacks(source)) {
      if (kind == kinds - 1) c.block.sources[source] = {};
      continue;
    }
    if (kind == 0) {
      const Revocation revoked{LoadRelaxed(c.view.control(c.rank()).revocation)};
      const Fault differs = FaultInHeader(c, source, header);
      if (EXPERTD_RARELY(revoked || differs)) {
        c.Fail(revoked ? revoked.fault() : differs);
        bad = true;
      }
    }
    if (kind == kinds - 1) {
      const Extent extent = header.extent;
      if (header.step != Stamp(c) || !sound(source, extent)) unsound = source;
      c.block.sources[source] = extent;
      zero_copy |= extent.where == Where::kZeroCopy;
    }
  }
  meanwhile();
  if (!EXPERTD_RARELY(c.team.SyncAny(bad || zero_copy || unsound >= 0))) return true;
  c.borrows = true;
  if (c.team.SyncAny(bad)) {
    EXPERTD_ROLLED
    for (int source = 0; source < c.ranks(); ++source) {
      if (c.block.sources[source].where == Where::kInbox) ClearMarkedRows(c, source);
    }
    return false;
  }
  if (unsound >= 0) FailCorrupt(c, unsound);
  return !c.team.SyncAny(unsound >= 0);
}

/// Where the offsets of a source's extent count from.
template <class Context>
EXPERTD_HD std::byte* WindowOf(const Context& c, int source, const Extent& extent) {
  return c.view.window(extent.where == Where::kPushed ? c.rank() : source);
}

/// After the block's last pull: credits each source of zero-copy rows. Fails if the abort word is
/// set, since a source that gave up waiting for its credit may have changed rows during the pull.
template <class Context>
EXPERTD_HD void CreditZeroCopy(Context& c) {
  if (!EXPERTD_RARELY(c.heard_all && c.borrows)) return;
  c.team.Sync();
  ForEach(c.team, c.ranks(), [&](int source) {
    if (source == c.rank() || c.block.sources[source].where != Where::kZeroCopy) return;
    AddRelease(c.lane(source).credits[c.rank()], ShareOfWhole(c.team.block(), c.team.blocks()));
    if (const Revocation revoked = LoadRevocation(c.view)) c.Fail(revoked.fault());
  });
}

/// With zero-copy input, holds the command until every reader has sent its credit.
template <class Context>
EXPERTD_HD void AwaitCredits(Context& c) {
  if (c.where() != Where::kZeroCopy) return;
  const uint64_t owed = ++c.state.zero_copy_calls * kWhole;
  if (c.team.block() != 0 || !c.heard_all) return;
  AwaitRanks(c, [&](int reader) {
    return reader == c.rank() || LoadAcquire(c.lane(c.rank()).credits[reader]) >= owed;
  });
}

/// A step with nothing in it.
template <class Context>
EXPERTD_HD void Barrier(Context& c) {
  if (c.sends()) {
    ForEachOwnPeer(c, c.ranks(), [&](int reader) {
      if (c.team.thread() == 0) WriteHeader(c, reader, {}, {});
    });
    RaiseFlags(c);
  }
  if (!c.receives()) return;
  if (AwaitPublications(c))
    ReadHeaders(
        c, [] {}, [](int, const Extent&) { return true; });
  ++c.state.step;
}

}  // namespace expertd
