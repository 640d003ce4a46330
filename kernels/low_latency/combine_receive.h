// The receive half of a low-latency combine: a token's owner adds up what each rank returns for it,
// unit by unit as that arrives, in the order that the public header specifies.
#pragma once

#include "kernels/low_latency/combine_send.h"

namespace expertd::low_latency {

/// A token's ids as its owner has sent them, and how their ranks return it.
template <class Context>
struct Token {
  template <class T>
  using PerId = typename Context::template PerId<T>;

  int number;
  PerId<int> experts;
  /// -1 for an id that leads nowhere, or to a rank that the step goes without.
  PerId<int> ranks;
  PerId<Source> sources;
  /// For each id, a bit for each id of its rank.
  PerId<uint32_t> same_rank;

  /// Issues the loads of a token's ids. `number` may be past the last token.
  EXPERTD_HD static PerId<Sent> Load(Context& c, int number) {
    const int topk = c.shape().topk;
    PerId<Sent> sent{};
    c.team.ForIds(topk, [&](int k) {
      if (number < c.command.tokens)
        sent[k] = InHandle<Sent>(c, c.geometry.handle.sent)[number * topk + k];
    });
    return sent;
  }

  EXPERTD_HD void Plan(Context& c, const PerId<Sent>& sent) {
    c.team.ForIds(c.shape().topk, [&](int k) {
      const int expert = experts[k] = sent[k].expert;
      const bool named = InRange32(expert, c.shape().experts);
      const int rank = c.geometry.experts.rank_of(named ? expert : 0);
      sources[k] = c.block.sources[rank];
      const bool comes = named && InRange32(sent[k].entry, sources[k].count);
      if (EXPERTD_RARELY(!comes && (named ? sources[k].form != 0 : expert != -1)))
        NoteUnsound(c, c.rank());
      ranks[k] = comes ? rank : -1;
      if (KeepsOwnRows(c) && comes && rank == c.rank()) ReadInPlace(c, k, sent[k].entry);
      if (c.is_remote(rank) && comes) ReadInMessage(c, k, sent[k].entry);
    });
    same_rank = c.team.IdsAlike(c.shape().topk, ranks);
  }

  /// Points an id's source at `x`, as if the token's row lay there at the token's place.
  EXPERTD_HD void ReadInPlace(Context& c, int k, int entry) {
    const uint32_t row = InHandle<uint32_t>(c, HandleLayout::kStarts)[c.rank()] + entry;
    if (EXPERTD_RARELY(row >= static_cast<uint32_t>(c.geometry.entries))) {
      ranks[k] = -1;
      return NoteUnsound(c, c.rank());
    }
    const uint64_t address = c.command.buffers[kX] + uint64_t{row} * c.geometry.x_stride;
    sources[k].rows = AtAddress<Unit>(address - sizeof(Unit) * (number * c.inbox().row_stride));
    sources[k].form &= ~Form::kMarked;
  }

  /// Moves an id's source likewise, since the rows of a message are packed.
  EXPERTD_HD void ReadInMessage(Context& c, int k, int entry) {
    const int place =
        c.by_token() ? entry
                     : Packing::Of(c, Packing::kReceived).Before(ranks[k], number * c.shape().topk);
    const int64_t rows = place - number * c.geometry.unsummed_rows;
    sources[k].rows += rows * c.inbox().row_stride;
  }

  EXPERTD_HD bool summed(int k) const { return sources[k].has(Form::kSummed); }
  /// Whether the id `k` decides where its rank's part comes in the order of the sum.
  EXPERTD_HD bool leads(const Context& c, int k) const { return TurnOf(c, same_rank[k]) == k; }
  EXPERTD_HD Term term(const Context& c, int k, uint32_t row, float weight, uint32_t flags) const {
    static_assert(Term::kIsMarked == Form::kMarked);
    return {AtAddress<Unit>(reinterpret_cast<uint64_t>(sources[k].rows) +
                            sizeof(Unit) * (row * c.inbox().row_stride)),
            weight, static_cast<uint16_t>(flags | (sources[k].form & Form::kMarked)),
            static_cast<int16_t>(ranks[k])};
  }
};

/// Lists in `terms` the rows of a token that every rank has summed, in the order of its sum.
/// Returns how many there are.
template <class Context>
EXPERTD_HD int ListParts(Context& c, const Token<Context>& token, Term* terms) {
  const uint32_t used = c.team.IdsWhere(
      c.shape().topk, [&](int k) { return token.ranks[k] >= 0 && token.leads(c, k); });
  c.team.ForIds(c.shape().topk, [&](int k) {
    if ((used >> k & 1) == 0 || !c.team.OwnsId(k)) return;
    terms[PopCount(used & BitsBelow(k))] =
        token.term(c, k, token.number, 1.0F, Term::kAdds | Term::kLastUse);
  });
  return PopCount(used);
}

/// The weight of each id's row. A row of the token layout has those of all ids on its rank.
template <class Context>
EXPERTD_HD auto WeightsOfRows(Context& c, const Token<Context>& token, uint32_t distinct) {
  const int topk = c.shape().topk;
  const int first = token.number * topk;
  typename Context::template PerId<float> weights{};
  c.team.ForIds(topk, [&](int k) {
    const bool repeats =
        IsExpanded(c) && c.command.buffers[kWeights] == 0 && (distinct >> k & 1) == 0;
    weights[k] = repeats ? 0.0F : PlainWeight(c, first + k);
  });
  if (EXPERTD_RARELY(
          !c.team.AllIds(topk, [&](int k) { return !Differs(c, first + k, token.experts[k]); }))) {
    c.team.ForIds(topk, [&](int k) { weights[k] = WeightAfterAnyChange(c.team, first + k); });
  }
  if (!c.by_token()) return weights;
  decltype(weights) sums{};
  c.team.ForIds(topk, [&](int k) { sums[k] = BitCast<float>(kLeftOut); });
  EXPERTD_ROLLED
  for (int other = 0; other < topk; ++other) {
    const float weight = weights.Of(other);
    c.team.ForIds(topk, [&](int k) {
      if ((token.same_rank[k] >> other & 1) != 0) sums[k] += weight;
    });
  }
  return sums;
}

/// As ListParts(), but in general: for a token for which the owner `forms_parts` of some ranks
/// itself, or whose parts add up node by node.
template <class Context>
EXPERTD_HD int ListRows(Context& c, const Token<Context>& token, bool forms_parts, Term* terms) {
  auto& team = c.team;
  const int topk = c.shape().topk;
  const auto& same_rank = token.same_rank;
  const auto same_expert = team.IdsAlike(topk, token.experts);
  const uint32_t distinct =
      team.IdsWhere(topk, [&](int k) { return (same_expert[k] & BitsBelow(k)) == 0; });
  const auto weights = WeightsOfRows(c, token, distinct);
  const uint32_t used = team.IdsWhere(
      topk, [&](int k) { return token.ranks[k] >= 0 && (token.leads(c, k) || !token.summed(k)); });

  typename Context::template PerId<uint32_t> same_node{};
  if constexpr (kSpansNodes<Context>) {
    typename Context::template PerId<int> nodes{};
    team.ForIds(topk,
                [&](int k) { nodes[k] = token.ranks[k] < 0 ? -1 : c.block.nodes[token.ranks[k]]; });
    same_node = team.IdsAlike(topk, nodes);
  }

  // As IdsAhead(), but each warp lane holds only its own key.
  typename Context::template PerId<int> keys{};
  typename Context::template PerId<uint32_t> ahead{};
  team.ForIds(topk, [&](int k) {
    keys[k] = TermKey(c, k, same_rank[k], kSpansNodes<Context> ? same_node[k] : 1);
  });
  EXPERTD_ROLLED
  for (int first = 0; first < topk; first += 4) {
    Unrolled<4>([&](int i) {
      const int key = keys.Of(first + i);
      team.ForIds(topk, [&](int k) { ahead[k] |= key < keys[k] ? used & 1U << (first + i) : 0; });
    });
  }

  team.ForIds(topk, [&](int k) {
    if ((used >> k & 1) == 0 || !team.OwnsId(k)) return;
    int row = token.number;
    uint32_t flags = Term::kLastUse | (c.by_token() && forms_parts ? Term::kCloses : Term::kAdds);
    if (!token.summed(k)) {
      const int within = PopCount(same_rank[k] & distinct & BitsBelow(LowestBit(same_expert[k])));
      row = row * c.geometry.unsummed_rows + Min(within, c.geometry.unsummed_rows - 1);
      const bool closes =
          RoundsOnce(c) ? PopCount(ahead[k]) == PopCount(used) - 1 : same_rank[k] >> k == 1;
      flags = (same_expert[k] >> k == 1 ? Term::kLastUse : 0) | (closes ? Term::kCloses : 0);
    }
    if ((used & same_node[k] & ~ahead[k] & ~(1U << k)) != 0) flags |= Term::kStaysInNode;
    terms[PopCount(ahead[k])] = token.term(c, k, row, weights[k], flags);
  });
  return PopCount(used);
}

/// Lists a token's biases in `terms`, and returns how many there are. A sum that rounds once has a
/// single part, which the biases open. If they are `alone`, with no rows, the last bias closes it.
template <class Context>
EXPERTD_HD int ListBiases(Context& c, int token, bool alone, Term* terms) {
  int count = 0;
  EXPERTD_UNROLL
  for (int bias = kBias0; bias <= kBias1; ++bias) {
    if (c.command.buffers[bias] == 0) continue;
    const bool last = alone && (bias == kBias1 || c.command.buffers[kBias1] == 0);
    const uint16_t flags = !RoundsOnce(c) ? Term::kAdds : last ? Term::kCloses : 0;
    Unit* rows = c.template buffer<Unit>(static_cast<Buffer>(bias));
    if (c.team.lane_id() == 0)
      terms[count] = {rows + int64_t{token} * c.inbox().value_units, 1.0F, flags};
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
    float of_node = 0.0F;
    EXPERTD_ROLLED
    for (int i = 0; i < (SumsWeights(c) ? count : 1); ++i) {
      const int source = SumsWeights(c) ? terms[i].source : token.ranks[k];
      if (source < 0) break;
      const Unit* packet = c.inbox_from(source) + c.inbox().row_weights + index;
      if (c.is_remote(source)) {
        const uint32_t first = token.number * c.geometry.unsummed_rows * c.inbox().row_stride;
        packet = (SumsWeights(c) ? terms[i].row : token.sources[k].rows + first) +
                 c.inbox().row_packets() + k;
      }
      auto weight = BitCast<float>(AwaitPacket(c, source, packet).first());
      if (kSpansNodes<Context> && SumsWeights(c)) {
        weight = of_node += weight;
        if ((terms[i].flags & Term::kStaysInNode) != 0) continue;
        of_node = 0.0F;
      }
      sum = SumsWeights(c) ? sum + weight : weight;
    }
    c.template buffer<float>(kOutWeights)[index] = sum;
  });
}

/// Waits for the marked units that `count` terms have in this warp lane's run.
template <class Team>
EXPERTD_COLD void AwaitTermsSlowly(Team team, int first_term, int count, int first) {
  const Shared& shared = team.low_latency_memory();
  const int end = Min(first + RunPieces::kSum * kPieceUnits, shared.geometry->inbox.value_units);
  EXPERTD_ROLLED
  for (const Term* term = shared.terms + first_term; count > 0; --count, ++term) {
    EXPERTD_ROLLED
    for (int unit = first; unit < end && (term->flags & Term::kIsMarked) != 0;
         unit += kPieceUnits) {
      AwaitMarkedSlowly(team, term->source, term->row + unit);
    }
  }
}

/// Loads a warp lane's units of up to kTerms terms, once all have come. A combine escapes no unit.
template <int kTerms, int kCount, class Context>
EXPERTD_HD void TakeTerms(Context& c, int first_term, int count, int first,
                          Run<kCount> (&runs)[kTerms]) {
  const Term* terms = c.block.terms + first_term;
  EXPERTD_ROLLED
  for (int polls = c.team.kQuickPolls;; --polls) {
    if (EXPERTD_RARELY(polls < 0)) AwaitTermsSlowly(c.team, first_term, Min(count, kTerms), first);
    bool pending = false;
    Unrolled<kTerms>([&](int n) {
      runs[n] = {n < count ? c.inbox().value_units - first : 0};
      const Unit* at = n < count ? Whole(terms[n].row + first) : nullptr;
      runs[n].ForEach([&](int offset, Unit& unit) { unit = c.team.Get(at[offset]); });
    });
    Unrolled<kTerms>(
        [&](int n) { pending |= runs[n].pending() && (terms[n].flags & Term::kIsMarked) != 0; });
    if (!EXPERTD_RARELY(pending) || polls < 0) return;
  }
}

/// Adds up a warp lane's units of `count` terms from the unit `first` on, and writes them to `to`
/// if `stores`. Without `forms_parts`, every term has Term::kAdds.
template <class Context>
EXPERTD_HD void SumUnits(Context& c, int first_term, int count, bool forms_parts, int first,
                         bool stores, Unit* to) {
  constexpr int kCount = RunPieces::kSum;
  constexpr int kTerms = 4;
  auto& team = c.team;
  const int left = c.inbox().value_units - first;
  if (left <= 0) return;
  typename Context::Eight totals[kCount];
  typename Context::Eight parts[kCount];
  typename Context::Eight nodes[kCount];
  EXPERTD_ROLLED
  for (; count > 0; count -= kTerms, first_term += kTerms) {
    const Term* terms = c.block.terms + first_term;
    Run<kCount> runs[kTerms];
    TakeTerms(c, first_term, count, first, runs);
    // The runs shift down to runs[0], so that one copy of the loop's body serves all terms.
    EXPERTD_ROLLED
    for (int n = 0; n < Min(count, kTerms); ++n) {
      const Term term = terms[n];
      Run<kCount> run = runs[0];
      run.left = left;
      Unrolled<kTerms - 1>([&](int later) { runs[later] = runs[later + 1]; });
      if ((term.flags & Term::kIsMarked) != 0) {
        Unrolled<kCount>([&](int i) { run.units[i].words[0] ^= kMarkKey; });
        if (!forms_parts || (term.flags & Term::kLastUse) != 0) {
          run.ForEach([&](int offset, Unit& unit) {
            Release(c, term.source, term.row + first + offset, unit);
          });
        }
      }
      if (forms_parts && (term.flags & Term::kAdds) == 0) {
        if (!IsLeftOut(term.weight))
          Unrolled<kCount>([&](int i) { parts[i].Add(term.weight, run.units[i]); });
        if ((term.flags & Term::kCloses) == 0) continue;
        Unrolled<kCount>([&](int i) {
          run.units[i] = parts[i].Rounded();
          parts[i] = {};
        });
      }
      if constexpr (kSpansNodes<Context>) {
        Unrolled<kCount>([&](int i) { nodes[i].Add(1.0F, run.units[i]); });
        if ((term.flags & Term::kStaysInNode) != 0) continue;
        Unrolled<kCount>([&](int i) {
          run.units[i] = nodes[i].Rounded();
          nodes[i] = {};
        });
      }
      Unrolled<kCount>([&](int i) { totals[i].Add(1.0F, run.units[i]); });
    }
  }
  Unrolled<kCount>([&](int i) {
    if (i * kPieceUnits >= left || !stores) return;
    team.Store(reinterpret_cast<std::byte*>(to + first + i * kPieceUnits), totals[i].Rounded());
  });
}

/// Whether `out` is also a bias, which a replay would need intact. If so, the step is always
/// replayed, and only the replay stores the sums.
template <class Context>
EXPERTD_HD bool StoresInReplay(const Context& c) {
  const uint64_t* buffers = c.command.buffers;
  const auto is_out = [&](Buffer bias) {
    return buffers[bias] != 0 && buffers[bias] == buffers[kOut];
  };
  return EXPERTD_RARELY(c.masks()) && (is_out(kBias0) || is_out(kBias1));
}

template <class Context>
EXPERTD_HD void ReceiveSpan(Context& c, const Token<Context>& token, const Turn& turn,
                            bool stores) {
  auto& team = c.team;
  const Command& command = c.command;
  const bool weighs = command.buffers[kWeights] != 0 || command.buffers[kIds] != 0;
  const bool forms_parts =
      c.by_token() ? weighs : RoundsOnce(c) || team.IdsWhere(c.shape().topk, [&](int k) {
        return token.ranks[k] >= 0 && !token.summed(k);
      }) != 0;
  const bool biases = EXPERTD_RARELY((command.buffers[kBias0] | command.buffers[kBias1]) != 0);
  const bool biases_last = SumOrderOf(c) == SumOrder::kBiasesLast;
  const int first_term = team.warp() * (c.shape().topk + kBiases);
  Term* const terms = c.block.terms + first_term;
  const int before = biases && !biases_last ? (command.buffers[kBias0] != 0 ? 1 : 0) +
                                                  (command.buffers[kBias1] != 0 ? 1 : 0)
                                            : 0;
  const int returns = forms_parts || kSpansNodes<Context>
                          ? ListRows(c, token, forms_parts, terms + before)
                          : ListParts(c, token, terms + before);
  int count = returns;
  if (biases)
    count += ListBiases(c, token.number, returns == 0, terms + (biases_last ? returns : 0));
  team.SyncWarp();
  Unit* to = c.template buffer<Unit>(kOut) + int64_t{token.number} * c.inbox().value_units;
  const int end = turn.end(c.inbox().received, c.inbox().value_units);
  EXPERTD_ROLLED
  for (int run = turn.first(c.inbox().received); run < end; run += RunPieces::kSum * kPieceUnits) {
    ForEachLane(team, [&](int lane) {
      SumUnits(c, first_term, count, forms_parts, run + lane, stores, to);
    });
  }
  if (EXPERTD_RARELY(command.buffers[kOutWeights] != 0) && turn.span == 0) {
    ReceiveRowWeights(c, token, terms + before, returns);
  }
  team.SyncWarp();
}

template <class Team>
EXPERTD_COLD void CheckDispatchedIds(Team team) {
  auto c = ContextOf(team);
  if ((BlockLoad(c.block.trouble) & Trouble::kDisagreed) != 0) return;
  ForEach(team, c.command.tokens * c.shape().topk, [&](int i) { CheckDispatched(c, i); });
}

/// Fails the combine if any of its `ids` was not dispatched. The closing block calls this, once it
/// has awaited the sources.
template <class Context>
EXPERTD_HD void ReportOnIds(Context& c) {
  if (EXPERTD_RARELY(c.command.buffers[kMissing] != 0)) WriteMissing(c);
  if (c.command.buffers[kIds] == 0) return;
  const Sent* sent = InHandle<Sent>(c, c.geometry.handle.sent);
  bool changed = false;
  ForEach(c.team, c.command.tokens * c.shape().topk,
          [&](int i) { changed |= Differs(c, i, sent[i].expert); });
  if (EXPERTD_RARELY(c.team.SyncAny(changed))) CheckDispatchedIds(c.team);
}

/// Notes in the Packing the ids of this rank's tokens for which other nodes return a row.
template <class Context>
EXPERTD_HD void PackReturns(Context& c) {
  const Packing packing = Packing::Of(c, Packing::kReceived);
  const Sent* sent = InHandle<Sent>(c, c.geometry.handle.sent);
  ForEachOnLastThreads(c.team, c.command.tokens * c.shape().topk, [&](int i) {
    const int expert = sent[i].expert;
    bool distinct = InRange32(expert, c.shape().experts);
    EXPERTD_ROLLED
    for (int first = c.geometry.by_topk.Into(i) * c.shape().topk; first < i; first += 8) {
      Unrolled<8>([&](int n) { distinct &= first + n >= i || sent[first + n].expert != expert; });
    }
    if (distinct) packing.Set(c.geometry.experts.rank_of(expert), i);
  });
}

/// Both ends count a message's rows by their own handles. If those differed, one missing row would
/// shift all later ones to other tokens.
template <class Context>
EXPERTD_HD void CheckPackedRows(Context& c) {
  const Packing packing = Packing::Of(c, Packing::kReceived);
  ForEach(c.team, c.ranks(), [&](int source) {
    if (!c.is_remote(source) || !c.block.sources[source].has(Form::kPresent)) return;
    const int rows = packing.Before(source, c.command.tokens * c.shape().topk);
    if (EXPERTD_RARELY(rows != ControlMessageFrom(c, source).rows)) NoteUnsound(c, source);
  });
}

/// Waits for each source's opening, and for any rows that come behind a flag. It ends in a barrier.
template <class Context>
EXPERTD_HD void AwaitOpenings(Context& c, bool replays) {
  if (kSpansNodes<Context> && !c.by_token()) PackReturns(c);
  ForEach(c.team, c.ranks(), [&](int source) {
    // Under the policy `mask` no relay sums for a node, so each rank counts as one.
    const int node =
        kSpansNodes<Context> && !c.masks() ? c.view.control(c.rank()).nodes.of[source] : source;
    NoteSource(c, source, AwaitOpening(c, source), replays);
    if (kSpansNodes<Context>) c.block.nodes[source] = static_cast<uint8_t>(node);
  });
  c.team.Sync();
}

/// In a replay, the closing block receives the step again, alone.
template <class Context>
EXPERTD_HD void ReceiveCombine(Context& c, bool replays) {
  const Spans& spans = c.inbox().received;
  Turn turn = Turn::First(c.team, c.movers(1), spans);
  auto sent = Token<Context>::Load(c, turn.row);
  if (!c.admitted()) return;
  AwaitOpenings(c, replays);
  if (c.closes()) ReportOnIds(c);
  if (kSpansNodes<Context> && c.closes() && !c.by_token()) CheckPackedRows(c);
  if (kSpansNodes<Context> && c.closes() && !replays) LookForOwnMask(c);
  if (StoresInReplay(c) && c.team.thread() == 0) BlockOr(c.block.trouble, Trouble::kDropped);
  EXPERTD_ROLLED
  while (turn.row < c.command.tokens) {
    const Turn next = turn.Next(spans);
    Token<Context> token{turn.row};
    token.Plan(c, sent);
    sent = Token<Context>::Load(c, next.row);
    ReceiveSpan(c, token, turn, replays || !StoresInReplay(c));
    turn = next;
  }
}

}  // namespace expertd::low_latency
