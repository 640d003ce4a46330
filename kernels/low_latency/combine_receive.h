// The receive half of a low-latency combine: a token's owner adds up what each rank returns for it,
// unit by unit as that arrives, in the order that the public header specifies.
#pragma once

#include "kernels/low_latency/combine_send.h"

namespace expertd::low_latency {

/// A token's ids as its owner has sent them, and how their ranks return it.
template <class Context>
struct Token {
  int number;
  typename Context::template PerId<int> experts;
  /// -1 for an id that leads nowhere, or to a rank that the step goes without.
  typename Context::template PerId<int> ranks;
  typename Context::template PerId<Opening> openings;
  /// For each id, a bit for each id of its rank.
  typename Context::template PerId<uint32_t> same_rank;

  /// Waits for the openings of the token's ranks, and for any rows of theirs behind a flag.
  EXPERTD_HD void Await(Context& c) {
    const int topk = c.shape().topk;
    c.team.ForIds(topk, [&](int k) {
      const Sent sent = InHandle<Sent>(c, c.geometry.handle.sent)[number * topk + k];
      const bool named = InRange(sent.expert, c.shape().experts);
      const int rank = named ? c.geometry.experts.rank_of(sent.expert) : c.rank();
      const Opening opening = openings[k] = named ? AwaitOpening(c, rank) : Opening{};
      const int rows = (number + 1) * RowsOfToken(c, opening.bits);
      const bool fits = opening.has(Form::kMarked)
                            ? rows <= c.inbox().marked_rows
                            : opening.has(Form::kSummed) || c.geometry.unsummed_fits;
      const bool comes = opening.has(Form::kPresent);
      const bool sound = comes ? fits && InRange(sent.entry, opening.count()) : named || sent.expert == -1;
      if (EXPERTD_RARELY(!sound)) NoteUnsound(c.step(), comes && !fits ? rank : c.rank());
      experts[k] = sent.expert;
      ranks[k] = comes && sound ? rank : -1;
      AwaitRowsFlag(c, rank, opening);
    });
    // No sum may overwrite a row that this rank has yet to send.
    if (EXPERTD_RARELY(c.command.in_place != 0)) AwaitRowsFlag(c.team, c.step(), c.rank());
    c.team.SyncWarp();
    same_rank = c.team.IdsAlike(topk, ranks);
  }

  EXPERTD_HD bool summed(int k) const { return openings[k].has(Form::kSummed); }
  /// Whether the id is the one by which its rank's part is ordered.
  EXPERTD_HD bool leads(const Context& c, int k) const {
    return SumOrderOf(c) == SumOrder::kBiasesLast ? (same_rank[k] & BitsBelow(k)) == 0
                                                  : same_rank[k] >> k == 1;
  }
  EXPERTD_HD Term term(const Context& c, int k, int row, float weight, uint32_t flags) const {
    if (c.is_marked(openings[k])) flags |= Term::kIsMarked;
    return {c.rows_from(ranks[k], openings[k]) + int64_t{row} * c.inbox().row_stride, weight,
            static_cast<uint16_t>(flags), static_cast<int16_t>(ranks[k])};
  }
};

/// Lists in `terms` the rows of a token that every rank has summed, in the order of its sum. Returns
/// how many there are.
template <class Context>
EXPERTD_HD int ListParts(Context& c, const Token<Context>& token, Term* terms) {
  const uint32_t used = c.team.IdsWhere(c.shape().topk, [&](int k) {
    return token.ranks[k] >= 0 && token.leads(c, k);
  });
  c.team.ForIds(c.shape().topk, [&](int k) {
    if ((used >> k & 1) == 0 || !c.team.OwnsId(k)) return;
    terms[PopCount(used & BitsBelow(k))] =
        token.term(c, k, token.number, 1.0F, Term::kAdds | Term::kLastUse);
  });
  return PopCount(used);
}

/// The weight of each id's row. A row of the token layout has those of all ids on its rank.
template <class Context>
EXPERTD_HD auto WeightsOfRows(Context& c, const Token<Context>& token) {
  const int topk = c.shape().topk;
  const int first = token.number * topk;
  const bool changed = IdsHaveChanged(c, first);
  typename Context::template PerId<float> weights{};
  c.team.ForIds(topk, [&](int k) { weights[k] = WeightOf(GivenIdsOf(c), first + k, IsExpanded(c), changed); });
  if (!c.by_token()) return weights;
  decltype(weights) sums{};
  EXPERTD_ROLLED
  for (int other = 0; other < topk; ++other) {
    const float weight = weights.Of(other);
    c.team.ForIds(topk, [&](int k) {
      if ((token.same_rank[k] >> other & 1) != 0) sums[k] += weight;
    });
  }
  return sums;
}

/// As ListParts(), where the owner forms any of the parts itself.
template <class Context>
EXPERTD_HD int ListRows(Context& c, const Token<Context>& token, Term* terms) {
  auto& team = c.team;
  const int topk = c.shape().topk;
  const auto weights = WeightsOfRows(c, token);
  const auto& same_rank = token.same_rank;
  const auto same_expert = team.IdsAlike(topk, token.experts);
  const uint32_t distinct = team.IdsWhere(topk, [&](int k) { return (same_expert[k] & BitsBelow(k)) == 0; });
  const uint32_t used = team.IdsWhere(topk, [&](int k) {
    return token.ranks[k] >= 0 && (token.leads(c, k) || !token.summed(k));
  });

  // Terms go by their rank's first or last id, and then by their own.
  typename Context::template PerId<int> keys{};
  typename Context::template PerId<int> positions{};
  team.ForIds(topk, [&](int k) {
    const bool by_first = SumOrderOf(c) == SumOrder::kBiasesLast;
    keys[k] = k + 32 * (RoundsOnce(c) ? 0 : by_first ? LowestBit(same_rank[k]) : BitWidth(same_rank[k]));
  });
  EXPERTD_ROLLED
  for (uint32_t rest = used; rest != 0; rest &= rest - 1) {
    const int key = keys.Of(LowestBit(rest));
    team.ForIds(topk, [&](int k) { positions[k] += key < keys[k] ? 1 : 0; });
  }

  team.ForIds(topk, [&](int k) {
    if ((used >> k & 1) == 0 || !team.OwnsId(k)) return;
    int row = token.number;
    uint32_t flags = Term::kLastUse | (c.by_token() ? Term::kCloses : Term::kAdds);
    if (!token.summed(k)) {
      const int within = PopCount(same_rank[k] & distinct & BitsBelow(LowestBit(same_expert[k])));
      row = row * c.geometry.unsummed_rows + Min(within, c.geometry.unsummed_rows - 1);
      const bool closes = RoundsOnce(c) ? positions[k] == PopCount(used) - 1 : same_rank[k] >> k == 1;
      flags = (same_expert[k] >> k == 1 ? Term::kLastUse : 0) | (closes ? Term::kCloses : 0);
    }
    terms[positions[k]] = token.term(c, k, row, weights[k], flags);
  });
  return PopCount(used);
}

/// Lists the biases of a token in `terms`, and returns how many there are. Where the sum is rounded
/// once they open its one part, which the last of them closes if the token is `alone` with them.
template <class Context>
EXPERTD_HD int ListBiases(Context& c, int token, bool alone, Term* terms) {
  int count = 0;
  EXPERTD_UNROLL
  for (int bias = kBias0; bias <= kBias1; ++bias) {
    if (c.command.buffers[bias] == 0) continue;
    const bool last = alone && (bias == kBias1 || c.command.buffers[kBias1] == 0);
    const uint16_t flags = !RoundsOnce(c) ? Term::kAdds : last ? Term::kCloses : 0;
    Unit* rows = c.command.template buffer<Unit>(static_cast<Buffer>(bias));
    if (c.team.lane() == 0) terms[count] = {rows + int64_t{token} * c.inbox().value_units, 1.0F, flags};
    ++count;
  }
  return count;
}

/// Gives each id the `x_weights` that its own rank returns, or their sum over the ranks of the
/// `count` terms.
template <class Context>
EXPERTD_HD void ReceiveRowWeights(Context& c, const Token<Context>& token, const Term* terms,
                                  int count) {
  c.team.ForIds(c.shape().topk, [&](int k) {
    if (!c.team.OwnsId(k)) return;
    const int index = token.number * c.shape().topk + k;
    float sum = 0.0F;
    EXPERTD_ROLLED
    for (int i = 0; i < (SumsWeights(c) ? count : 1); ++i) {
      const int source = SumsWeights(c) ? terms[i].source : token.ranks[k];
      if (source < 0) break;
      const Unit* packet = c.inbox_from(source) + c.inbox().row_weights + index;
      const auto weight = BitCast<float>(AwaitPacket(c, source, packet).first());
      sum = SumsWeights(c) ? sum + weight : weight;
    }
    c.command.template buffer<float>(kOutWeights)[index] = sum;
  });
}

/// Adds up a run of each of `count` terms, from the unit `first` on, and stores it in `to`. Without
/// kParts every term has Term::kAdds.
template <int kCount, bool kParts, class Context>
EXPERTD_HD void SumRun(Context& c, const Term* terms, int count, int first, Unit* to) {
  constexpr int kTerms = 4;
  const int left = c.inbox().value_units - first;
  typename Context::Eight totals[kCount];
  typename Context::Eight parts[kCount];
  EXPERTD_ROLLED
  for (; count > 0; count -= kTerms, terms += kTerms) {
    Run<kCount> runs[kTerms];
    const auto marked = [&](int n) { return n < count && (terms[n].flags & Term::kIsMarked) != 0; };
    const auto load = [&] {
      Unrolled<kTerms>([&](int n) {
        runs[n] = {terms[n < count ? n : 0].row + first, n < count ? left : 0};
        runs[n].Load(c);
      });
    };
    const auto came = [&] {
      bool pending = false;
      Unrolled<kTerms>([&](int n) { pending |= marked(n) && runs[n].pending(); });
      return !pending;
    };
    load();
    if (EXPERTD_RARELY(!PollBriefly(c, c.rank(), came, load))) {
      Unrolled<kTerms>([&](int n) {
        if (marked(n)) runs[n].AwaitSlowly(c, terms[n].source);
      });
    }
    Unrolled<kTerms>([&](int n) {
      if (n >= count) return;
      const Term term = terms[n];
      if (marked(n)) runs[n].Open(c, term.source, !kParts || (term.flags & Term::kLastUse) != 0);
      if (kParts && (term.flags & Term::kAdds) == 0) {
        if (!IsLeftOut(term.weight)) {
          Unrolled<kCount>([&](int i) { parts[i].Add(term.weight, runs[n].units[i]); });
        }
        if ((term.flags & Term::kCloses) == 0) return;
        Unrolled<kCount>([&](int i) {
          runs[n].units[i] = parts[i].Rounded();
          parts[i] = {};
        });
      }
      Unrolled<kCount>([&](int i) { totals[i].Add(1.0F, runs[n].units[i]); });
    });
  }
  Unrolled<kCount>([&](int i) {
    if (i * kPieceUnits >= left) return;
    c.team.Store(reinterpret_cast<std::byte*>(to + first + i * kPieceUnits), totals[i].Rounded());
  });
}

template <int kCount, class Context>
EXPERTD_HD void ReceiveRun(Context& c, int number, int first) {
  auto& team = c.team;
  const Command& command = c.command;
  Token<Context> token{number};
  token.Await(c);
  const bool parts = (c.by_token() ? command.buffers[kWeights] != 0 : RoundsOnce(c)) ||
                     team.IdsWhere(c.shape().topk, [&](int k) { return token.ranks[k] >= 0 && !token.summed(k); }) != 0;
  const bool biases = EXPERTD_RARELY((command.buffers[kBias0] | command.buffers[kBias1]) != 0);
  const bool biases_last = SumOrderOf(c) == SumOrder::kBiasesLast;
  Term* const terms = c.block.terms + team.warp() * (c.shape().topk + kBiases);
  const int before = biases && !biases_last
                         ? (command.buffers[kBias0] != 0 ? 1 : 0) + (command.buffers[kBias1] != 0 ? 1 : 0)
                         : 0;
  const int returns = EXPERTD_RARELY(parts) ? ListRows(c, token, terms + before) : ListParts(c, token, terms + before);
  int count = returns;
  if (biases) count += ListBiases(c, number, returns == 0, terms + (biases_last ? returns : 0));
  team.SyncWarp();
  Unit* to = command.buffer<Unit>(kOut) + int64_t{number} * c.inbox().value_units;
  ForEachLane(team, [&](int lane) {
    EXPERTD_RARELY(parts) ? SumRun<kCount, true>(c, terms, count, first + lane, to)
                          : SumRun<kCount, false>(c, terms, count, first + lane, to);
  });
  if (EXPERTD_RARELY(command.buffers[kOutWeights] != 0) && first == 0) {
    ReceiveRowWeights(c, token, terms + before, returns);
  }
}

/// Fails the combine if any of its `ids` was not dispatched. The closing block calls this, once it
/// has checked the headers. It begins with a barrier.
template <class Context>
EXPERTD_HD void ReportOnIds(Context& c) {
  const GivenIds given = GivenIdsOf(c);
  const int ids = given.ids != nullptr ? c.command.tokens * c.shape().topk : 0;
  bool changed = false;
  ForEach(c.team, ids, [&](int i) { changed |= given.differs(i); });
  changed = c.team.SyncAny(changed);
  if (EXPERTD_RARELY(c.command.buffers[kMissing] != 0)) WriteMissing(c);
  if (!EXPERTD_RARELY(changed) || (BlockLoad(c.block.trouble) & Trouble::kDisagreed) != 0) return;
  ForEach(c.team, ids, [&](int i) { CheckDispatched(c, i); });
}

template <class Context>
EXPERTD_HD void ReceiveCombine(Context& c) {
  ForEachRun<LL_CR>(c, c.movers(1), c.command.tokens, c.inbox().value_units, 0,
                    [&](auto pieces, int token, int first) {
                      ReceiveRun<decltype(pieces)::value>(c, token, first);
                    });
}

}  // namespace expertd::low_latency
