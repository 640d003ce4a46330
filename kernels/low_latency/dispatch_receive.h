// The receive half of a low-latency dispatch. Every block reads the sources' totals for itself, and
// then each unit is read once, as soon as it has come, and written to all its places.
#pragma once

#include "kernels/low_latency/dispatch_send.h"

namespace expertd::low_latency {

/// The sources' totals in shared memory, with the methods of expertd::BlockTotals.
struct Totals {
  /// [source][local expert, and then the entries]
  uint32_t* table;
  uint32_t* padded;
  uint32_t* firsts;
  int ranks;
  int experts;

  template <class Context>
  EXPERTD_HD static Totals Of(const Context& c) {
    const auto tables = Shared::Tables::For(c.geometry, c.ranks());
    uint32_t* words = c.block.words;
    return {words + tables.totals, words + tables.padded, words + tables.firsts, c.ranks(),
            c.geometry.inbox.local_experts};
  }

  EXPERTD_HD uint32_t from(int source, int column) const {
    return table[source * (experts + 1) + column];
  }
  EXPERTD_HD uint32_t before(int source, int column) const {
    uint32_t sum = 0;
    EXPERTD_ROLLED
    for (int earlier = 0; earlier < source; earlier += 4) {
      Unrolled<4>([&](int i) { sum += earlier + i < source ? from(earlier + i, column) : 0; });
    }
    return sum;
  }
  EXPERTD_HD uint32_t rows(int expert) const { return before(ranks, expert); }
  EXPERTD_HD uint32_t start(int source) const { return before(source, experts); }
  EXPERTD_HD uint32_t rows_end(int expert) const { return firsts[expert] + rows(expert); }
  EXPERTD_HD uint32_t padding_end(int expert) const { return firsts[expert] + padded[expert]; }
};

/// Waits for each source's opening and totals, and for any rows that come behind a flag. It ends in
/// a barrier.
template <class Context>
EXPERTD_HD void AwaitTotals(Context& c, const Totals& totals) {
  auto& team = c.team;
  const int columns = totals.experts + 1;
  ForEachFromWarp(team, 3, c.ranks(), [&](int source) {
    Opening opening = AwaitOpening(c, source);
    const int most = opening.has(Form::kMarked) ? c.inbox().marked_rows : kMaxTokens;
    if (EXPERTD_RARELY(opening.count() > Min(most, c.shape().max_tokens))) {
      NoteUnsound(c.step(), source);
      opening = {};
    }
    c.block.openings[source] = opening;
    BlockMax(c.block.most_tokens, opening.count());
    AwaitRowsFlag(c, source, opening);
  });
  ForEachOnLastThreads(team, c.ranks() * columns, [&](int i) {
    const int source = SmallQuotient(i, columns);
    const Unit* packet = c.inbox_from(source) + InboxLayout::kHeaderPackets + (i - source * columns);
    totals.table[i] = AwaitPacket(c, source, packet).first() & 0xffff;
  });
  team.Sync();
  if (!EXPERTD_RARELY(c.masks())) return;
  ForEach(team, c.ranks() * columns, [&](int i) {
    if (c.block.openings[SmallQuotient(i, columns)].bits == 0) totals.table[i] = 0;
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
    for (int earlier = 0; earlier < expert; earlier += 16) {
      Unrolled<16>([&](int i) { first += earlier + i < expert ? totals.padded[earlier + i] : 0; });
    }
    totals.firsts[expert] = Min(first, kMostPackedRows);
  });
  c.team.Sync();
}

/// Where the ids of a token that has come lead.
template <class Context>
struct Places {
  /// A bit for each id that has a row.
  uint32_t placed;
  /// The row counts from the expert's first in the expert layout. An id that leads nowhere has -1.
  typename Context::template PerId<int> rows;
  typename Context::template PerId<Choice> choices;

  EXPERTD_HD int in_layout(const Context& c, int k) const {
    return rows[k] + (ByExpert(c) && rows[k] >= 0 ? choices[k].expert * c.geometry.capacity : 0);
  }

  /// Waits for the token's routing, and returns whether its row comes here. A row that has no place,
  /// for lack of capacity, must still be taken from the inbox.
  EXPERTD_HD bool Await(Context& c, const Totals& totals, int source, int token) {
    const int topk = c.shape().topk;
    const Unit* packets = c.inbox_from(source) + c.inbox().routing + token * topk;
    c.team.ForIds(topk, [&](int k) {
      const Choice choice = choices[k] = Choice::Unpack(AwaitPacket(c, source, packets + k));
      const bool leads = c.by_token() ? k == 0 && choice.entry >= 0 : choice.expert >= 0;
      const int column = c.by_token() || !leads ? totals.experts : Min(choice.expert, totals.experts);
      uint32_t row = totals.before(source, column) + (c.by_token() ? choice.entry : choice.position);
      if (IsExpanded(c)) row += totals.firsts[column < totals.experts ? column : 0];
      const bool sound = choice.expert < totals.experts && row < static_cast<uint32_t>(c.geometry.capacity);
      if (EXPERTD_RARELY(leads && !sound)) NoteUnsound(c.step(), source);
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
    c.command.template buffer<float>(kOutWeights)[places.rows[k]] = sums[k];
  });
}

/// Writes a token's routing to the handle and to the optional outputs.
template <class Context>
EXPERTD_HD void DeliverRouting(Context& c, const Totals& totals, int source, int token,
                               const Places<Context>& places) {
  const Command& command = c.command;
  const uint64_t received = c.geometry.handle.received;
  if (IsExpanded(c) && command.buffers[kOutWeights] != 0) DeliverRowWeights(c, places);
  c.team.ForIds(c.shape().topk, [&](int k) {
    const Choice& choice = places.choices[k];
    const uint32_t entry = totals.start(source) + choice.entry;
    if (!c.team.OwnsId(k) || choice.entry < 0) return;
    if (EXPERTD_RARELY(entry >= static_cast<uint32_t>(c.geometry.entries))) {
      return NoteUnsound(c.step(), source);
    }
    const int index = static_cast<int>(entry) * c.shape().topk + k;
    const int row = places.in_layout(c, k);
    if (row >= 0 && command.buffers[kOutTokens] != 0) {
      // Two ids that name one expert lead to one row.
      StoreAlike(command.buffer<int32_t>(kOutTokens)[row], token);
    }
    if (!c.by_token()) {
      InHandle<Received>(c, received)[index] = {token, row};
      return;
    }
    if (k == 0) InHandle<int32_t>(c, received)[entry] = token;
    if (command.buffers[kOutIds] != 0) StoreOutId(c, index, choice.expert);
    if (command.buffers[kOutWeights] == 0) return;
    const bool kept = choice.expert >= 0 || command.whole_weights != 0;
    command.buffer<float>(kOutWeights)[index] = kept ? choice.weight : 0.0F;
  });
}

/// Writes a run of values, from the unit `first` on, to all places of its row.
template <int kCount, class Context>
EXPERTD_HD void DeliverValues(Context& c, Run<kCount>& run, int first, const Places<Context>& places) {
  const int row_bytes = c.geometry.row_bytes;
  typename Context::template PerId<int> rows{};
  c.team.ForIds(c.shape().topk, [&](int k) { rows[k] = places.in_layout(c, k); });
  std::byte* const out = c.command.buffer(kOut) + first * sizeof(Unit);
  EXPERTD_ROLLED
  for (uint32_t rest = places.placed; rest != 0; rest &= rest - 1) {
    std::byte* to = out + int64_t{rows.Of(LowestBit(rest))} * row_bytes;
    if (!EXPERTD_RARELY(row_bytes % 16 != 0)) {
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
    rows[k] = reinterpret_cast<uint64_t>(out.row(places.choices[k].expert, places.rows[k]));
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

/// Delivers one run of a source's token. Behind the runs of its values come one for its scales and
/// one for its routing. A marked run is loaded beside the routing, which says whether it comes.
template <int kCount, class Context>
EXPERTD_HD void DeliverRun(Context& c, const Totals& totals, int source, int token, int first) {
  const InboxLayout& inbox = c.inbox();
  const Opening opening = c.block.openings[source];
  if (token >= opening.count()) return;
  const bool marked = c.is_marked(opening);
  Unit* const row = c.rows_from(source, opening) + token * inbox.row_stride;
  const bool values = first < inbox.value_units;
  const bool scales = !values && inbox.scale_units != 0 && first - kCount * kPieceUnits < inbox.value_units;
  Places<Context> places{};
  bool comes = true;
  ForEachLane(c.team, [&](int lane) {
    Run<kCount> run{row + (values ? first : inbox.value_units) + lane,
                    (values   ? inbox.value_units - first
                     : scales ? Min(inbox.scale_units, kPieceUnits)
                              : 0) - lane};
    if (comes && marked) run.Load(c);
    if (lane == c.team.lane()) comes = places.Await(c, totals, source, token);
    if (!comes || !(values || scales)) return;
    EXPERTD_RARELY(!marked) ? run.Load(c) : run.Take(c, source);
    if (values) return DeliverValues(c, run, first + lane, places);
    Run<1> more{run.at, inbox.scale_units - lane, {run.units[0]}};
    EXPERTD_ROLLED
    for (int unit = lane;; unit += kPieceUnits) {
      DeliverScales(c, more.units[0], unit, places);
      if (unit - lane + kPieceUnits >= inbox.scale_units) break;
      more.at += kPieceUnits;
      more.left -= kPieceUnits;
      more.Load(c);
      if (marked) more.Take(c, source);
    }
  });
  if (comes && !values && !scales) DeliverRouting(c, totals, source, token, places);
}

/// Writes the counts and the handle's header at once. Recover() takes them back if any block fails.
template <class Context>
EXPERTD_HD void ReportCounts(Context& c, const Totals& totals) {
  CloseDispatch(c, totals, true, static_cast<int>(c.block.most_tokens));
  if (EXPERTD_RARELY(c.command.buffers[kMissing] != 0)) WriteMissing(c);
  // The totals of a source that disagrees mean nothing.
  if (c.team.thread() == c.team.threads() / 2 &&
      (BlockLoad(c.block.trouble) & Trouble::kDisagreed) == 0) {
    CheckCapacity(c, totals);
  }
}

template <class Context>
EXPERTD_HD void ReceiveDispatch(Context& c) {
  const Totals totals = Totals::Of(c);
  if (c.closes()) CheckHeaders(c, {});
  AwaitTotals(c, totals);
  // The token layout packs its experts only to report where they end.
  if (PacksExperts(c) && (IsExpanded(c) || c.closes())) PackTotals(c, totals);
  if (c.closes()) ReportCounts(c, totals);
  const int turns = static_cast<int>(c.block.most_tokens) * c.ranks();
  ForEachRun<LL_DR>(c, c.movers(1), turns, c.inbox().value_units, c.inbox().scale_units != 0 ? 2 : 1, [&](auto pieces, int turn, int first) {
    const int token = c.geometry.by_ranks.Into(turn);
    DeliverRun<decltype(pieces)::value>(c, totals, turn - token * c.ranks(), token, first);
  });
  if (ByExpert(c)) return;
  PadOutIds(c, static_cast<int>(totals.start(c.ranks())));
  ClearPadding(c, totals);
}

}  // namespace expertd::low_latency
