// The receive half of a low-latency dispatch. Every block reads the sources' totals for itself, and
// then each unit is read once, as soon as it has come, and written to all its places.
#pragma once

#include "kernels/low_latency/dispatch_send.h"

namespace expertd::low_latency {

/// The sources' totals in shared memory, with the methods of expertd::BlockTotals.
struct Totals {
  /// [sources + 1][local experts + 1]: prefix sums over sources. The last column counts entries.
  uint32_t* table;
  uint32_t* padded;
  uint32_t* firsts;
  int ranks;
  int experts;

  template <class Context>
  EXPERTD_HD static Totals Of(const Context& c) {
    const auto tables = Shared::Tables::For(c.inbox(), c.ranks());
    uint32_t* words = c.block.words;
    return {words + tables.before, words + tables.padded, words + tables.firsts, c.ranks(),
            c.inbox().columns - 1};
  }

  EXPERTD_HD uint32_t& before(int source, int column) const {
    return table[source * (experts + 1) + column];
  }
  EXPERTD_HD uint32_t from(int source, int column) const {
    return before(source + 1, column) - before(source, column);
  }
  EXPERTD_HD uint32_t rows(int expert) const { return before(ranks, expert); }
  EXPERTD_HD uint32_t start(int source) const { return before(source, experts); }
  EXPERTD_HD uint32_t rows_end(int expert) const { return firsts[expert] + rows(expert); }
  EXPERTD_HD uint32_t padding_end(int expert) const { return firsts[expert] + padded[expert]; }
};

template <class Context>
EXPERTD_HD void ClearTables(Context& c) {
  const int units = CeilDiv(Shared::Tables::For(c.inbox(), c.ranks()).end, 4);
  ForEach(c.team, units, [&](int i) { reinterpret_cast<Unit*>(c.block.words)[i] = {}; });
}

/// Waits for each source's opening and totals, and for any rows that come behind a flag. The table
/// starts as zeros. It ends in a barrier.
template <class Context>
EXPERTD_HD void AwaitTotals(Context& c, const Totals& totals, bool replays) {
  auto& team = c.team;
  const int columns = c.inbox().columns;
  ForEach(team, c.ranks() * columns, [&](int i) {
    const int source = c.inbox().by_columns.Into(i);
    const int column = i - source * columns;
    const Unit* at = c.inbox_from(source) + (InboxLayout::kHeaderPackets + column);
    uint64_t word = 0;
    Packet packet{};
    const bool came = PollBriefly(team, [&] {
      word = LoadOpening(c, source);
      if (!c.is_remote(source) || (IsOpen(c, word) && Opening::In(word).has(Form::kPresent))) {
        packet = {team.Get(*at)};
      }
      return IsOpen(c, word) && (word >= kMaskedFlag || packet.is_of(c.state.step));
    });
    Opening opening = Opening::In(word);
    if (EXPERTD_RARELY(!came)) {
      opening = AwaitOpeningSlowly(team, source);
      if (opening.has(Form::kPresent)) packet = AwaitPacketSlowly(team, source, at);
    }
    if (packet.is_of(c.state.step) && packet.second() != RoutingForm(c)) opening = {};
    const uint32_t rows = opening.has(Form::kPresent) ? packet.first() & 0xffff : 0;
    EXPERTD_ROLLED
    for (int later = source + 1; rows != 0 && later <= c.ranks(); ++later) {
      BlockAdd(totals.before(later, column), rows);
    }
    if (column != 0) return;
    BlockMax(c.block.largest_batch, Min(opening.count(), c.shape().max_tokens));
    NoteSource(c, source, opening, replays);
  });
  team.Sync();
}

/// Lets each expert's rows begin behind the padding of the one before it. It ends in a barrier.
template <class Context>
EXPERTD_HD void PackTotals(Context& c, const Totals& totals) {
  ForEach(c.team, totals.experts, [&](int expert) {
    const uint32_t rows = totals.rows(expert);
    totals.padded[expert] = c.geometry.alignment == 1 ? rows : Padded(c, rows);
  });
  c.team.Sync();
  ForEach(c.team, totals.experts, [&](int expert) {
    uint32_t first = 0;
    EXPERTD_ROLLED
    for (int earlier = 0; earlier < expert; earlier += 8) {
      Unrolled<8>([&](int i) { first += earlier + i < expert ? totals.padded[earlier + i] : 0; });
    }
    totals.firsts[expert] = Min(first, kMaxPackedRows);
  });
  c.team.Sync();
}

/// The output rows to which a received token's ids lead.
template <class Context>
struct Places {
  /// A bit for each id that has a row.
  uint32_t placed;
  /// Each id's row in the whole layout, or -1 if it has none.
  typename Context::template PerId<int> rows;
  typename Context::template PerId<Choice> choices;
  typename Context::template PerId<int> tokens;

  /// Waits for the routing of a source's row, whose `index` is its token, or in a message its
  /// entry. Returns whether the row comes here. A row that has no place, for lack of capacity, must
  /// still be taken from the inbox.
  EXPERTD_HD bool Await(Context& c, const Totals& totals, int source, int index) {
    const int topk = c.shape().topk;
    const InboxLayout& inbox = c.inbox();
    const uint32_t packets =
        c.is_remote(source) ? inbox.message_rows() + index * inbox.row_stride + inbox.row_packets()
                            : inbox.routing + index * topk;
    c.team.ForIds(topk, [&](int k) {
      Choice choice = Choice::Unpack(AwaitPacket(c, source, c.inbox_from(source) + (packets + k)));
      tokens[k] = index;
      if (c.is_remote(source) && choice.entry >= 0) {
        tokens[k] = choice.entry;
        choice.entry = index;
        if (EXPERTD_RARELY(tokens[k] >= c.block.sources[source].count)) NoteUnsound(c, source);
      }
      choices[k] = choice;
      const bool leads = c.by_token() ? k == 0 && choice.entry >= 0 : choice.expert >= 0;
      const int column =
          c.by_token() ? totals.experts : Min<uint32_t>(choice.expert, totals.experts);
      uint32_t row =
          totals.before(source, column) + (c.by_token() ? choice.entry : choice.position);
      if (IsExpanded(c)) row += totals.firsts[column];
      const bool sound = choice.expert < totals.experts && InRange32(row, c.geometry.capacity);
      if (EXPERTD_RARELY(leads && !sound)) NoteUnsound(c, source);
      if (ByExpert(c)) row += column * c.geometry.capacity;
      rows[k] = leads && sound ? static_cast<int>(row) : -1;
    });
    placed = c.team.IdsWhere(topk, [&](int k) { return rows[k] >= 0; });
    return c.team.IdsWhere(topk, [&](int k) { return choices[k].entry >= 0; }) != 0;
  }
};

/// Gives each row of the expanded layout the weights of the ids that lead to it.
template <class Context>
EXPERTD_HD void DeliverRowWeights(Context& c, const Places<Context>& places) {
  const int topk = c.shape().topk;
  const auto alike = c.team.IdsAlike(topk, places.rows);
  typename Context::template PerId<float> weights{};
  c.team.ForIds(topk, [&](int k) { weights[k] = places.choices[k].weight; });
  auto sums = weights;
  const auto first = [&](int k) { return (alike[k] & BitsBelow(k)) == 0; };
  const uint32_t repeats = places.placed & ~c.team.IdsWhere(topk, first);
  EXPERTD_ROLLED
  for (uint32_t rest = repeats; EXPERTD_RARELY(rest != 0); rest &= rest - 1) {
    const float weight = weights.Of(LowestBit(rest));
    c.team.ForIds(topk, [&](int k) {
      if ((alike[k] >> LowestBit(rest) & 1) != 0) sums[k] += weight;
    });
  }
  c.team.ForIds(topk, [&](int k) {
    if (places.rows[k] < 0 || !first(k) || !c.team.OwnsId(k)) return;
    c.template buffer<float>(kOutWeights)[places.rows[k]] = sums[k];
  });
}

/// Writes a token's routing to the handle and to the optional outputs.
template <class Context>
EXPERTD_HD void DeliverRouting(Context& c, const Totals& totals, int source,
                               const Places<Context>& places) {
  const Command& command = c.command;
  const uint64_t received = c.geometry.handle.received;
  if (IsExpanded(c) && command.buffers[kOutWeights] != 0) DeliverRowWeights(c, places);
  c.team.ForIds(c.shape().topk, [&](int k) {
    const Choice& choice = places.choices[k];
    const uint32_t entry = totals.start(source) + choice.entry;
    if (!c.team.OwnsId(k) || choice.entry < 0) return;
    if (EXPERTD_RARELY(entry >= static_cast<uint32_t>(c.geometry.entries))) {
      return NoteUnsound(c, source);
    }
    const int index = static_cast<int>(entry) * c.shape().topk + k;
    const int row = places.rows[k];
    const int token = places.tokens[k];
    if (row >= 0 && command.buffers[kOutTokens] != 0) {
      // Two ids that name one expert lead to one row.
      StoreAlike(c.template buffer<int32_t>(kOutTokens)[row], token);
    }
    if (!c.by_token()) {
      InHandle<Received>(c, received)[index] = {token, row};
      return;
    }
    if (k == 0) InHandle<int32_t>(c, received)[entry] = token;
    if (command.buffers[kOutIds] != 0) StoreOutId(c, index, choice.expert);
    if (command.buffers[kOutWeights] == 0) return;
    const bool kept = choice.expert >= 0 || command.whole_weights != 0;
    c.template buffer<float>(kOutWeights)[index] = kept ? choice.weight : 0.0F;
  });
}

/// Writes a run of values, from the unit `first` on, to all places of its row.
template <int kCount, class Context>
EXPERTD_HD void DeliverValues(Context& c, Run<kCount>& run, int first,
                              const Places<Context>& places) {
  const int row_bytes = c.geometry.row_bytes;
  std::byte* const out = Whole(c.buffer(kOut) + first * sizeof(Unit));
  EXPERTD_ROLLED
  for (uint32_t rest = places.placed; rest != 0; rest &= rest - 1) {
    std::byte* to = Whole(out + int64_t{places.rows.Of(LowestBit(rest))} * row_bytes);
    if (!EXPERTD_RARELY(HasOddRows(c))) {
      run.ForEach([&](int offset, Unit& unit) { c.team.Store(to + offset * sizeof(Unit), unit); });
      continue;
    }
    run.ForEach([&](int offset, Unit& unit) {
      Unrolled<4>([&](int word) {
        if (16 * (first + offset) + 4 * word >= row_bytes) return;
        At<uint32_t>(to, offset * sizeof(Unit))[word] = unit.words[word];
      });
    });
  }
}

/// Writes the four scales of the unit `unit` beside each place of their row.
template <class Context>
EXPERTD_HD void DeliverScales(Context& c, Unit scales, int unit, const Places<Context>& places) {
  const OutScales<Context> out(c);
  int column = 4 * unit;
  int count = c.geometry.scale_words - column;
  if (c.command.scale_layout == ScaleLayout::kUe8m0) {
    uint32_t packed = 0;
    Unrolled<4>([&](int i) { packed |= i < count ? (scales.words[i] >> 23 & 0xff) << 8 * i : 0; });
    scales.words[0] = packed;
    column = unit;
    count = Min(count, 1);
  }
  typename Context::template PerId<uint64_t> rows{};
  c.team.ForIds(c.shape().topk, [&](int k) {
    if (places.rows[k] < 0) return;
    const int expert = places.choices[k].expert;
    const int row = places.rows[k] - (ByExpert(c) ? expert * c.geometry.capacity : 0);
    rows[k] = reinterpret_cast<uint64_t>(out.row(expert, row));
  });
  const int64_t step = out.word_step();
  EXPERTD_ROLLED
  for (uint32_t rest = places.placed; rest != 0; rest &= rest - 1) {
    uint32_t* to = AtAddress<uint32_t>(rows.Of(LowestBit(rest))) + column * step;
    Unrolled<4>([&](int i) {
      if (i < count) to[i * step] = scales.words[i];
    });
  }
}

/// Returns a warp lane's units of a run from `at` on, once they have come.
template <int kCount, class Context>
EXPERTD_HD Run<kCount> TakeRun(Context& c, int source, bool marked, Unit* at, int left) {
  Run<kCount> run;
  EXPERTD_ROLLED
  for (int polls = c.team.kQuickPolls;; --polls) {
    if (EXPERTD_RARELY(polls < 0)) {
      at = SettleInSlot(c.team, source, at, Min(left, kCount * kPieceUnits));
      marked = false;
    }
    run = {left};
    run.ForEach([&](int offset, Unit& unit) { unit = c.team.Get(at[offset]); });
    if (!EXPERTD_RARELY(marked && run.pending())) break;
  }
  Unrolled<kCount>([&](int i) { run.units[i].words[0] ^= marked ? kMarkKey : 0; });
  if (marked) run.ForEach([&](int offset, Unit& unit) { Release(c, source, at + offset, unit); });
  return run;
}

/// Delivers a span of a source's row, if its routing says that it comes here. The first span of
/// its scales delivers that routing too.
template <class Context>
EXPERTD_HD void DeliverSpan(Context& c, const Totals& totals, int source, int index,
                            const Stretch& span) {
  constexpr int kCount = RunPieces::kDeliver;
  const Source from = c.block.sources[source];
  Places<Context> places{};
  if (c.is_remote(source) && index >= static_cast<int>(totals.from(source, totals.experts))) return;
  if (index >= from.count || !places.Await(c, totals, source, index)) return;
  Unit* const row = from.rows + index * c.inbox().row_stride;
  EXPERTD_ROLLED
  for (int begin = span.begin; begin < span.end; begin += kCount * kPieceUnits) {
    ForEachLane(c.team, [&](int lane) {
      const int first = begin + lane;
      auto run = TakeRun<kCount>(c, source, from.has(Form::kMarked), row + first, span.end - first);
      if (span.scales < 0) return DeliverValues(c, run, first, places);
      DeliverScales(c, run.units[0], span.scales * kPieceUnits + lane, places);
    });
  }
  if (span.scales == 0) DeliverRouting(c, totals, source, places);
}

/// Writes the counts and the handle's header early. Recover() overwrites them if any block fails.
template <class Context>
EXPERTD_HD void ReportCounts(Context& c, const Totals& totals) {
  CloseDispatch(c, totals, true, static_cast<int>(c.block.largest_batch));
  if (EXPERTD_RARELY(c.command.buffers[kMissing] != 0)) WriteMissing(c);
  // The totals of a source that disagrees mean nothing.
  if (c.team.thread() == c.team.threads() / 2 &&
      (BlockLoad(c.block.trouble) & Trouble::kDisagreed) == 0) {
    CheckCapacity(c, totals);
  }
}

/// In a replay, the closing block receives the step again, alone.
template <class Context>
EXPERTD_HD void ReceiveDispatch(Context& c, bool replays) {
  const Totals totals = Totals::Of(c);
  const Spans& spans = c.inbox().received;
  AwaitTotals(c, totals, replays);
  // The token layout packs its experts only to report where they end.
  if (!ByExpert(c) && PacksExperts(c) && (IsExpanded(c) || c.closes())) PackTotals(c, totals);
  const int rows = static_cast<int>(c.block.largest_batch) * c.ranks();
  if (c.closes()) ReportCounts(c, totals);
  if (kSpansNodes<Context> && c.closes() && !replays) LookForOwnMask(c);
  EXPERTD_ROLLED
  for (Turn turn = Turn::First(c.team, c.movers(1), spans); turn.row < rows;
       turn = turn.Next(spans)) {
    const int index = c.geometry.by_ranks.Into(turn.row);
    DeliverSpan(c, totals, turn.row - index * c.ranks(), index,
                Stretch::Of(turn, spans, c.inbox()));
  }
  if (ByExpert(c)) return;
  PadOutIds(c, static_cast<int>(totals.start(c.ranks())));
  ClearPadding(c, totals);
}

}  // namespace expertd::low_latency
