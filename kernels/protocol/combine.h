#pragma once

#include "kernels/protocol/combine_ahead.h"

namespace expertd {

/// Loads where each owner's entries start, and checks them and the header against the command.
/// Every thread returns the same.
template <class Context>
EXPERTD_HD Fault LoadStarts(Context& c, const HandleHeader& handle) {
  const int32_t* starts = InHandle<int32_t>(c, HandleLayout::kStarts);
  bool disordered = !InRange(handle.most_tokens, kMaxTokens + 1) ||
                    handle.most_tokens < c.command.tokens ||
                    (c.shape().max_tokens != 0 && handle.most_tokens > c.shape().max_tokens);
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

/// The tokens of each owner that a combine's rounds cover. Ranks that differ on who is missing
/// differ on the largest batch, so under the policy `mask` they take the largest that there can be.
template <class Context>
EXPERTD_HD int TokensToCover(const Context& c, const HandleHeader& handle) {
  return c.masks() ? c.shape().max_tokens : handle.most_tokens;
}

/// Reads the handle's header, or zeros in its place if the handle is bad, and notes whose it is.
template <class Context>
EXPERTD_HD Fault OpenHandle(Context& c, HandleHeader& handle) {
  handle = *InHandle<HandleHeader>(c, 0);
  Fault fault = LoadStarts(c, handle);
  // The sums of one round would overwrite rows of the next.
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
  const bool many = handle.most_tokens > kMostUnsummedTokens;
  const bool fused = c.command.phase == Phase::kBoth;
  // A peer that has seen more ranks may have seen a larger batch, and then needs the weights.
  const bool needed = handle.partial != 0;
  if (c.kDecodes) return {0, tokens, true, many || needed, many && fused};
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

/// Returns the tokens of each owner that the round has covered, or -1 if it has failed.
template <class Context>
EXPERTD_HD int ReceiveCombine(Context& c, const CombineRound& round, int most_tokens,
                              const Fault& fault) {
  PrefetchRouting(c);  // Again, since the rows have pushed it out of the cache.
  const bool ahead = !fault && OpenTokensAhead(c);
  bool expected = true;
  const bool published = AwaitPublications(
      c, [] {},
      [&](int source, const Extent& e) {
        if (ahead && IsAsExpected(e, c.block.sources[source])) return true;
        expected = false;
        return fault || SoundCombineExtent(c, round, source, e);
      });
  if (!published) return -1;
  if (EXPERTD_RARELY(fault)) {  // The handle has gone bad since the send half.
    c.Fail(fault);
    return -1;
  }
  if (c.kDecodes && !EXPERTD_RARELY(c.team.SyncAny(!ahead || LacksEntries(c) || !expected))) {
    WorkOffSums(c, true);
    return round.tokens;
  }
  const int covered = c.by_token() && AllInPlace(c) ? most_tokens : round.tokens;
  OpenTokens(c, round.first_token, Max(Min(covered, c.command.tokens - round.first_token), 0),
             [&](bool last) { WorkOffSums(c, last); });
  return covered;
}

template <class Context>
EXPERTD_HD void Combine(Context& c) {
  HandleHeader handle;
  const Fault fault = OpenHandle(c, handle);
  const int most_tokens = TokensToCover(c, handle);
  int first_token = 0;
  do {
    const CombineRound round = PlanRound(c, handle, first_token);
    ExpectExtents(c, round);
    if (EXPERTD_RARELY(c.sends() && fault)) SendFault(c, fault);
    if (c.sends() && !fault && !SendCombine(c, round)) return;
    if (!c.receives()) return;
    if (!c.sends() && round.weights_first && !fault && !AwaitWeights(c)) return;
    const int covered = ReceiveCombine(c, round, most_tokens, fault);
    ++c.state.step;
    if (covered < 0) return;
    first_token += covered;
  } while (!c.kDecodes && first_token < most_tokens);
}

/// Fills the results with NaN. The last block to finish calls this. Right values of
/// blocks that succeeded may still land on top.
template <class Context>
EXPERTD_HD void PoisonCombine(Context& c) {
  const auto fill = [&](Buffer buffer, int64_t words) {
    uint32_t* to = c.command.template buffer<uint32_t>(buffer);
    if (to == nullptr) return;
    ForEach(c.team, words, [&](int64_t i) { to[i] = kNanAsBf16OrFloat; });
  };
  fill(kOut, int64_t{c.command.tokens} * c.shape().hidden / 2);
  fill(kOutWeights, int64_t{c.command.tokens} * c.shape().topk);
}

}  // namespace expertd
