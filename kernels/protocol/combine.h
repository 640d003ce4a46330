#pragma once

#include "kernels/protocol/combine_receive.h"

namespace expertd {

/// Loads where each owner's entries start, and checks them and the header against the command.
/// Every thread returns the same.
template <class Context>
EXPERTD_HD Fault LoadStarts(Context& c, const HandleHeader& handle) {
  const int32_t* starts = InHandle<int32_t>(c, HandleLayout::kStarts);
  bool disordered = !InRange(handle.largest_batch, kMaxTokens + 1) ||
                    handle.largest_batch < c.command.tokens ||
                    (c.shape().max_tokens != 0 && handle.largest_batch > c.shape().max_tokens);
  ForEach(c.team, c.ranks() + 1, [&](int owner) {
    const int32_t start = starts[owner];
    disordered |= start < (owner == 0 ? 0 : starts[owner - 1]);
    c.block.starts[owner] = start;
  });
  disordered = c.team.SyncAny(disordered);
  if (const Fault fault = FaultInHandle(c, handle)) return fault;
  if (EXPERTD_RARELY(disordered))
    return {Cause::kBadHandle, c.rank(), static_cast<int64_t>(Field::kMagic)};
  const int received = c.block.starts[c.ranks()];
  if (IsExpanded(c) && handle.rows > c.geometry.capacity) {
    return {Cause::kOverflow, c.rank(), 0, handle.rows, c.geometry.capacity};
  }
  if (received <= c.geometry.entries) return {};
  return {Cause::kOverflow, c.rank(), 0, received, c.geometry.capacity};
}

/// How many tokens of each owner a combine's rounds cover. Under the policy `mask` that is
/// `max_tokens`, since ranks that disagree on who is missing may disagree on the largest batch.
template <class Context>
EXPERTD_HD int TokensToCover(const Context& c, const HandleHeader& handle) {
  return c.masks() ? c.shape().max_tokens : handle.largest_batch;
}

/// Reads the handle's header, or zeros if the handle is bad, and notes its dispatch in c.dispatch.
template <class Context>
EXPERTD_HD Fault OpenHandle(Context& c, HandleHeader& handle) {
  handle = *InHandle<HandleHeader>(c, 0);
  Fault fault = LoadStarts(c, handle);
  // In place, the sums of one round would overwrite input rows of the next.
  const int tokens = TokensToCover(c, handle);
  if (EXPERTD_RARELY(c.command.in_place != 0) && !fault && tokens > c.geometry.round_tokens) {
    fault = {Cause::kInPlaceCombine, c.rank(), 0, tokens, c.geometry.round_tokens};
  }
  c.dispatch = fault ? -1 : handle.dispatch;
  if (EXPERTD_RARELY(fault)) handle = {};
  return fault;
}

template <class Context>
EXPERTD_HD CombineRound PlanRound(const Context& c, const HandleHeader& handle, int first_token) {
  const Geometry& g = c.geometry;
  const int tokens = TokensToCover(c, handle);
  const bool many = handle.largest_batch > kMaxUnsummedTokens;
  const bool fused = c.command.phase == Phase::kBoth;
  // A peer that has seen more ranks may have seen a larger batch, and then needs the weights.
  const bool needed = handle.partial != 0;
  const bool forms_parts = !c.by_token() && !RoundsOnce(c);
  const bool early = forms_parts && (many || !g.unsummed_fits);
  return {first_token, Min(g.round_tokens, tokens - first_token), tokens <= g.round_tokens,
          early || (forms_parts && needed), c.by_token() || (early && fused)};
}

/// Whether no rank needs its slots for this operation, which then takes one round at any size.
template <class Context>
EXPERTD_HD bool AllInPlace(const Context& c) {
  EXPERTD_ROLLED
  for (int source = 0; source < c.ranks(); ++source) {
    if (c.block.sources[source].rounds != 0) return false;
  }
  return true;
}

/// A large fused combine that pushes sums earlier chunks while it sends later ones, to keep the
/// link busy. A chunk's tokens are a multiple of the grid's warps.
template <class Context>
EXPERTD_HD CombineChunks PlanChunks(const Context& c, const CombineRound& round) {
  const CombineChunks one{1, round.tokens};
  // Under the policy `mask` a source counts wholly or not at all.
  if (c.command.phase != Phase::kBoth || c.where() != Where::kPushed || c.masks() ||
      c.command.in_place != 0 || c.geometry.rows == 0 || c.ranks() == 1) {
    return one;
  }
  const int warps = c.team.blocks() * c.team.warps();
  const int each = warps * Max(CeilDiv(round.tokens, kMaxCombineChunks * warps),
                               CeilDiv(c.team.kChunkBytesOfWarp, c.geometry.row_bytes));
  return round.tokens >= 2 * each ? CombineChunks{CeilDiv(round.tokens, each), each} : one;
}

/// Whether every rank has written its header and returned its rows for the round's first `tokens`.
/// This never waits, so ranks need not agree on their chunks. A whole warp calls it.
template <class Context>
EXPERTD_HD bool HaveReturned(Context& c, int tokens) {
  uint32_t lacking = 0;
  EXPERTD_ROLLED
  for (int first = 0; first < c.ranks(); first += 32) {
    lacking |= c.team.IdsWhere(Min(c.ranks() - first, 32), [&](int i) {
      return LoadAcquire(c.lane(c.rank()).progress[first + i]) <
                 ProgressAfter(c.state.step, tokens) &&
             !HasPublished(c, first + i);
    });
  }
  c.team.SyncWarp();
  return lacking == 0;
}

/// HaveReturned(), polled for up to kBoardIntervalNs. Without the wait, fast warps would leave all
/// their sums for the end, while the slowest warp summed early and so delayed the rank's flag.
template <class Context>
EXPERTD_HD bool ReturnSoon(Context& c, int tokens) {
  const uint64_t start = c.team.Now();
  EXPERTD_ROLLED
  while (!HaveReturned(c, tokens)) {
    const uint64_t waited = c.team.Now() - start;
    if (c.team.OnOneLane([&] { return waited > kBoardIntervalNs ? 1 : 0; })) return false;
    c.team.Pause(waited);
  }
  return true;
}

/// Checks the round's headers. `fault` is what is wrong with the handle.
template <class Context>
EXPERTD_HD bool ReadCombineHeaders(Context& c, const CombineRound& round, const Fault& fault) {
  const auto sound = [&](int source, const Extent& e) {
    return fault || SoundCombineExtent(c, round, source, e);
  };
  if (!ReadHeaders(
          c, [] {}, sound))
    return false;
  if (EXPERTD_RARELY(fault)) c.Fail(fault);  // The handle has gone bad since the send half.
  return !fault;
}

/// Sends and sums a round, as far as the command's phase goes. Returns the tokens of each owner
/// that it has covered, or -1 if the command ends here.
template <class Context>
EXPERTD_HD int RunRound(Context& c, const CombineRound& round, int largest_batch,
                        const Fault& fault) {
  auto& team = c.team;
  const bool sends = c.sends() && !fault;
  const CombineChunks chunks = sends ? PlanChunks(c, round) : CombineChunks{1, round.tokens};
  if (EXPERTD_RARELY(c.sends() && fault)) SendFault(c, fault);
  if (sends) OpenRound(c, round, chunks);
  if (!c.sends() && round.weights_first && !fault && !AwaitWeights(c)) return -1;
  Weights weights = Weights::kUnknown;
  int covered = round.tokens;
  // Only `summed`, a count of chunks, differs among the warps of a block.
  bool read = false;
  bool sound = true;
  int summed = 0;
  // Each turn sends a chunk and sums earlier chunks. With several chunks there are two more turns:
  // one at the start, when reading the headers costs least, and one at the end, which is the only
  // turn that waits long for peers.
  const int turns = chunks.count > 1 ? chunks.count : 0;
  EXPERTD_ROLLED
  for (int chunk = turns != 0 ? -1 : 0; chunk <= turns; ++chunk) {
    if (sends && InRange32(chunk, chunks.count)) SendChunk(c, round, chunks, chunk, weights);
    if (weights == Weights::kAbsent || !c.receives()) return -1;
    const bool last = chunk == turns;
    // Prefetch again, since the rows have evicted the routing from the cache.
    if (last) PrefetchRouting(c);
    if (last && !AwaitPublications(c)) sound = false;
    if (sound && (last || (!read && !team.SyncAny(!HaveReturned(c, 0))))) {
      sound = ReadCombineHeaders(c, round, fault);
      read = true;
    }
    // Warps take turns, so that half of them send while the others sum.
    if (!sound || !read || (chunk < chunks.count - 1 && (chunk + team.warp()) % 2 == 0)) continue;
    if (c.by_token() && AllInPlace(c)) covered = largest_batch;
    EXPERTD_ROLLED
    for (; summed < (last ? chunks.count : chunk) &&
           (last || ReturnSoon(c, (summed + 1) * chunks.tokens));
         ++summed) {
      const bool ends = summed == chunks.count - 1;
      const int first = round.first_token + summed * chunks.tokens;
      const int end =
          Min(ends ? round.first_token + covered : first + chunks.tokens, c.command.tokens);
      team.FenceRows();
      OpenTokens(c, round, first, Max(end - first, 0),
                 [&](bool done) { WorkOffSums(c, done && ends); });
    }
  }
  ++c.state.step;
  return sound ? covered : -1;
}

template <class Context>
EXPERTD_HD void Combine(Context& c) {
  HandleHeader handle;
  const Fault fault = OpenHandle(c, handle);
  const int largest_batch = TokensToCover(c, handle);
  int first_token = 0;
  do {
    const int covered = RunRound(c, PlanRound(c, handle, first_token), largest_batch, fault);
    if (covered < 0) return;
    first_token += covered;
  } while (first_token < largest_batch);
}

/// Fills the results with NaN. The last block to finish calls this. Correct values from blocks that
/// succeeded may still land on top.
template <class Context>
EXPERTD_HD void PoisonCombine(Context& c) {
  const auto fill = [&](Buffer buffer, int64_t words) {
    uint32_t* to = c.template buffer<uint32_t>(buffer);
    if (to == nullptr) return;
    ForEach(c.team, words, [&](int64_t i) { to[i] = kNanAsBf16OrFloat; });
  };
  fill(kOut, int64_t{c.command.tokens} * c.shape().hidden / 2);
  fill(kOutWeights, int64_t{c.command.tokens} * c.shape().topk);
}

}  // namespace expertd
