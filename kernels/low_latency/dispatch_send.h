// The send half of a low-latency dispatch. A row's place at its reader depends only on its token's
// index, so rows are sent while one block for each reader is still planning the routing.
#pragma once

#include "kernels/low_latency/header.h"
#include "kernels/protocol/tile.h"

namespace expertd::low_latency {

/// What one id of a token means to a reader, as it travels in a packet. All zeros lead nowhere.
struct Choice {
  /// The token's number among the source's entries at the reader, or -1 if it does not go there.
  /// In a message the row's place says that, and this is the token instead.
  int entry;
  /// Local to the reader, or -1.
  int expert;
  /// How many earlier tokens of the source chose that expert.
  int position;
  float weight;

  EXPERTD_HD Unit Pack(uint64_t step) const {
    return Packet::Make(step, static_cast<uint32_t>(position) << 16 | (expert + 1),
                        BitCast<uint32_t>(weight), entry + 1);
  }
  EXPERTD_HD static Choice Unpack(const Packet& packet) {
    return {static_cast<int>(packet.small()) - 1, static_cast<int>(packet.first() & 0xffff) - 1,
            static_cast<int>(packet.first() >> 16), BitCast<float>(packet.second())};
  }
};

/// Counts a tile of tokens for one reader. It has a column for each of the reader's experts, and a
/// last one for the reader. A token that names an expert twice sets one bit, and takes one row.
struct Tile {
  Unit* bitmap;
  uint32_t* running;

  EXPERTD_HD void Set(uint32_t token, int column) const {
    BlockOr(bitmap[column].words[token / 32], uint32_t{1} << token % 32);
  }
  EXPERTD_HD bool Has(uint32_t token, int column) const {
    return (bitmap[column].words[token / 32] >> token % 32 & 1) != 0;
  }
  /// The column's count before `token`. kTileTokens gives the count after the whole tile.
  EXPERTD_HD int Before(int token, int column) const {
    const Unit bits = bitmap[column];
    auto count = static_cast<int>(running[column]);
    Unrolled<kTileWords>(
        [&](int word) { count += PopCount(bits.words[word] & BitsBelowAny(token - 32 * word)); });
    return count;
  }
};

/// The arguments that decide the layout and meaning of a source's routing. They travel with each
/// total, so that no block follows the routing of a source that disagrees on them.
template <class Context>
EXPERTD_HD uint32_t RoutingForm(const Context& c) {
  return c.shape().experts << 8 | c.shape().topk << 2 | static_cast<uint32_t>(c.shape().layout);
}

/// A reader's experts, and the tokens of one tile.
struct TileOfReader {
  int reader;
  int first_expert;
  int experts;
  int first_id;
  int ids;
  /// Whether the reader is sent anything.
  bool posts;
};

/// The id at `index`, or a number that is no id if it does not fit 32 bits.
template <class Context>
EXPERTD_HD int LoadId32(const Context& c, int index) {
  const int words = c.command.id_type == IdType::kInt64 ? 2 : 1;
  const int32_t* id = c.template buffer<int32_t>(kIds) + index * words;
  const int32_t low = id[0];
  const int32_t high = id[words - 1];
  return words == 1 || high == low >> 31 ? low : INT32_MIN;
}

/// Sets the tile's bits. The token layout needs no positions, and counts an expert as often as it
/// is named.
template <class Context>
EXPERTD_HD void MarkTile(Context& c, const Tile& tile, const TileOfReader& of) {
  ForEach(c.team, of.ids, [&](int i) {
    const int id = LoadId32(c, of.first_id + i);
    if (EXPERTD_RARELY(id != -1 && !InRange32(id, c.shape().experts))) {
      BlockMax(c.block.first_bad, ~static_cast<uint32_t>(of.first_id + i));
    }
    if (id < of.first_expert || id >= of.first_expert + of.experts) return;
    const int expert = id - of.first_expert;
    const int token = c.geometry.by_topk.Into(i);
    tile.Set(token, of.experts);
    c.by_token() ? void(BlockAdd(tile.running[expert], 1)) : tile.Set(token, expert);
  });
}

/// Posts the Choice of each id of the tile, and notes in the handle where each id has gone.
template <class Context>
EXPERTD_HD void PostTile(Context& c, const Tile& tile, const TileOfReader& of) {
  const float* weights = c.template buffer<float>(kWeights);
  ForEach(c.team, of.ids, [&](int i) {
    const uint32_t index = of.first_id + i;
    const int id = LoadId32(c, index);
    const int token = c.geometry.by_topk.Into(i);
    const bool here = id >= of.first_expert && id < of.first_expert + of.experts;
    const int expert = here ? id - of.first_expert : -1;
    const int entry = tile.Before(token, of.experts);
    Choice choice{tile.Has(token, of.experts) ? entry : -1, expert,
                  c.by_token() ? 0 : tile.Before(token, Max(expert, 0)),
                  weights != nullptr ? weights[index] : 0.0F};
    if (of.posts && !c.is_remote(of.reader)) {
      c.team.Put(c.inbox_to(of.reader)[c.inbox().routing + index], choice.Pack(c.state.step));
    } else if (of.posts && choice.entry >= 0) {
      Unit* const row = c.rows_to(of.reader, false) + entry * c.inbox().row_stride;
      choice.entry = c.geometry.by_topk.Into(index);
      c.team.Put(row[c.inbox().row_packets() + i - token * c.shape().topk],
                 choice.Pack(c.state.step));
    }
    if (here || (of.reader == c.rank() && !InRange32(id, c.shape().experts))) {
      InHandle<Sent>(c, c.geometry.handle.sent)[index] = here ? Sent{id, entry} : Sent{-1, -1};
    }
  });
}

template <class Context>
EXPERTD_HD Tile TileOf(const Context& c) {
  return {reinterpret_cast<Unit*>(c.block.words),
          c.block.words + Shared::Tables::For(c.inbox(), c.ranks()).running};
}

/// Empties the tile's bitmap between two barriers. The counts carry over if `goes_on`.
template <class Team>
EXPERTD_COLD void ClearTile(Team team, bool goes_on) {
  const auto c = ContextOf(team);
  const Tile tile = TileOf(c);
  team.Sync();
  ForEach(team, c.inbox().max_columns, [&](int column) {
    tile.running[column] = goes_on ? tile.Before(kTileTokens, column) : 0;
    tile.bitmap[column] = {};
  });
  team.Sync();
}

template <class Team>
EXPERTD_COLD void PostBadId(Team team, int reader) {
  auto c = ContextOf(team);
  PostFault(c, reader, BadIdFault(c, c.block.first_bad));
}

/// Plans the batch for one reader, and posts its routing, its totals and the opening. The whole
/// block calls this, with an empty tile.
template <class Context>
EXPERTD_HD void PostRouting(Context& c, int reader, uint32_t form) {
  auto& team = c.team;
  const Tile tile = TileOf(c);
  const int ids = c.command.tokens * c.shape().topk;
  const int tile_ids = kTileTokens * c.shape().topk;
  TileOfReader of{reader, c.geometry.experts.first(reader), c.geometry.experts.count(reader)};
  EXPERTD_ROLLED
  while (true) {
    of.ids = Min(tile_ids, ids - of.first_id);
    MarkTile(c, tile, of);
    team.Sync();
    if (!c.admitted()) return;
    of.posts = !c.skips(reader);
    PostTile(c, tile, of);
    if (!EXPERTD_RARELY((of.first_id += tile_ids) < ids)) break;
    ClearTile(team, true);
  }
  if (!of.posts) return;
  ForEachOnLastThreads(team, of.experts + 1, [&](int column) {
    team.Put(c.inbox_to(reader)[InboxLayout::kHeaderPackets + column],
             Packet::Make(c.state.step, tile.Before(kTileTokens, column), RoutingForm(c)));
  });
  if (team.thread() != team.threads() / 2) return;
  if (EXPERTD_RARELY(c.block.first_bad != 0)) return PostBadId(team, reader);
  PostOpening(c, reader, Opening::For(form, c.command.tokens));
}

/// Notes in the Packing which tokens go to each rank of other nodes. It ends in a barrier.
template <class Context>
EXPERTD_HD void PackTokens(Context& c) {
  const Packing packing = Packing::Of(c, Packing::kSent);
  ForEach(c.team, c.command.tokens * c.shape().topk, [&](int i) {
    const int id = LoadId32(c, i);
    if (!InRange32(id, c.shape().experts)) return;
    packing.Set(c.geometry.experts.rank_of(id), c.geometry.by_topk.Into(i));
  });
  c.team.Sync();
}

/// The ranks that have any of a token's experts.
template <class Context>
struct Readers {
  /// Load() puts the low 32 bits of the token's ids here, and Find() turns them into ranks. An id
  /// that is out of range fails the step in any case.
  typename Context::template PerId<int> ranks;
  /// A bit for the first id that names each rank.
  uint32_t firsts;
  /// Across nodes: the row's place at each id's rank.
  typename Context::template PerId<int> places;

  EXPERTD_HD void Load(Context& c, int token) {
    const int words = c.command.id_type == IdType::kInt64 ? 2 : 1;
    c.team.ForIds(c.shape().topk, [&](int k) {
      ranks[k] = c.template buffer<int32_t>(kIds)[(token * c.shape().topk + k) * words];
    });
  }

  EXPERTD_HD void Find(Context& c, uint32_t form, int token) {
    const int topk = c.shape().topk;
    c.team.ForIds(topk, [&](int k) {
      const bool named = InRange32(ranks[k], c.shape().experts);
      const int rank = c.geometry.experts.rank_of(named ? ranks[k] : 0);
      ranks[k] = !named ? -1 : (form & Form::kInOutbox) != 0 ? c.rank() : rank;
      if constexpr (kSpansNodes<Context>) {
        places[k] = c.is_remote(rank) ? Packing::Of(c, Packing::kSent).Before(rank, token) : token;
      }
    });
    const auto alike = c.team.IdsAlike(topk, ranks);
    firsts = c.team.IdsWhere(topk, [&](int k) {
      return ranks[k] >= 0 && (alike[k] & BitsBelow(k)) == 0 && c.admitted() && !c.skips(ranks[k]);
    });
  }

  /// Calls send(to, key) for each reader, with the place there of a `unit` of the token's row, and
  /// the key of PutComputed().
  template <class Send>
  EXPERTD_HD void ForEach(Context& c, uint32_t form, int token, int unit, Send send) const {
    const bool marked = (form & Form::kMarked) != 0;
    const uint32_t key = marked ? kMarkKey : 0;
    Unit* const to = c.rows_to(0, marked) + (token * c.inbox().row_stride + unit);
    EXPERTD_ROLLED
    for (uint32_t rest = firsts; rest != 0; rest &= rest - 1) {
      const uint32_t reader = ranks.Of(LowestBit(rest));
      if constexpr (kSpansNodes<Context>) {
        const int place = places.Of(LowestBit(rest));
        send(c.rows_to(reader, marked) + (place * c.inbox().row_stride + unit),
             c.is_remote(reader) ? 0 : key);
      } else {
        send(AtAddress<Unit>(reinterpret_cast<uint64_t>(to) + reader * c.view.window_bytes), key);
      }
    }
  }
};

/// Casts and sends a span of a token. Each piece gives one unit of scales.
template <class Context>
EXPERTD_HD void CastAndSend(Context& c, uint32_t form, const Turn& turn) {
  constexpr int kCount = RunPieces::kCast;
  constexpr int kRunUnits = kCount * kPieceUnits;
  auto& team = c.team;
  const int token = turn.row;
  const std::byte* row = c.buffer(kX) + int64_t{token} * c.geometry.x_stride;
  const int units = c.inbox().value_units;
  const int begin = turn.first(c.inbox().sent);
  const int end = turn.end(c.inbox().sent, units);
  Readers<Context> readers{};
  readers.Load(c, token);

  EXPERTD_ROLLED
  for (int run = begin; run < end; run += kRunUnits) {
    ForEachLane(team, [&](int lane) {
      const int first = run + lane;
      decltype(team.LoadToCast(row, 0, 0)) loaded[kCount];
      Cast casts[kCount];
      Unrolled<kCount>([&](int i) {
        loaded[i] = team.LoadToCast(row, first + i * kPieceUnits, c.shape().hidden);
      });
      if (run == begin && lane == team.lane_id()) readers.Find(c, form, token);
      Unrolled<kCount>([&](int i) {
        casts[i] = team.CastUnit(loaded[i], c.shape().format == Format::kCastFp8Pow2);
      });
      readers.ForEach(c, form, token, first, [&](Unit* to, uint32_t key) {
        Unrolled<kCount>([&](int i) {
          if (first + i * kPieceUnits >= units) return;
          PutComputed(c, to + i * kPieceUnits, casts[i].values, key);
          if (lane == 0)
            PutComputed(c, to + (units - run + run / kPieceUnits + i), casts[i].scales, key);
        });
      });
    });
  }
}

/// Loads a unit that is not 16 aligned, contiguous bytes: four words from `first` on, out of
/// `words` that lie `stride` apart.
EXPERTD_HD Unit GatherUnit(const uint32_t* from, int first, int words, int64_t stride) {
  Unit unit{};
  Unrolled<4>([&](int i) {
    if (first + i < words) unit.words[i] = from[(first + i) * stride];
  });
  return unit;
}

/// Whether rows of single bytes are an odd multiple of 8 bytes long. The test of `hidden` is
/// redundant, but folds to false in a specialised kernel.
template <class Context>
EXPERTD_HD bool HasOddRows(const Context& c) {
  return c.shape().hidden % 16 != 0 && c.geometry.row_bytes % 16 != 0;
}

/// The units of a row that a Turn covers: a span of values, or one piece of the scales.
struct Stretch {
  int begin;
  int end;
  /// Which piece of the scales this is, or a negative number for values.
  int scales;

  EXPERTD_HD static Stretch Of(const Turn& turn, const Spans& spans, const InboxLayout& inbox) {
    const int piece = turn.span - spans.of_values;
    if (piece < 0) return {turn.first(spans), turn.end(spans, inbox.value_units), piece};
    const int begin = inbox.value_units + piece * kPieceUnits;
    return {begin, Min(begin + kPieceUnits, inbox.value_units + inbox.scale_units), piece};
  }
};

/// Sends a span of a token as it is.
template <class Context>
EXPERTD_HD void CopyAndSend(Context& c, uint32_t form, const Turn& turn) {
  constexpr int kCount = RunPieces::kCopy;
  const Geometry& g = c.geometry;
  const int token = turn.row;
  const std::byte* row = c.buffer(kX) + int64_t{token} * g.x_stride;
  const Stretch span = Stretch::Of(turn, c.inbox().sent, c.inbox());
  const bool odd = HasOddRows(c) || c.command.x_stride % 16 != 0;
  Readers<Context> readers{};
  readers.Load(c, token);

  EXPERTD_ROLLED
  for (int run = span.begin; run < span.end; run += kCount * kPieceUnits) {
    ForEachLane(c.team, [&](int lane) {
      const int first = run + lane;
      Run<kCount> loaded{span.end - first};
      if (span.scales >= 0) {
        const auto* scales =
            c.template buffer<uint32_t>(kXScales) + int64_t{token} * g.x_scale_row_stride;
        loaded.units[0] = GatherUnit(scales, 4 * (span.scales * kPieceUnits + lane), g.scale_words,
                                     g.x_scale_word_stride);
      } else {
        loaded.ForEach([&](int offset, Unit& unit) {
          unit = EXPERTD_RARELY(odd) ? GatherUnit(reinterpret_cast<const uint32_t*>(row),
                                                  4 * (first + offset), g.row_bytes / 4, 1)
                                     : c.team.Load(row + (first + offset) * sizeof(Unit));
        });
      }
      if (run == span.begin && lane == c.team.lane_id()) readers.Find(c, form, token);
      readers.ForEach(c, form, token, first, [&](Unit* to, uint32_t key) {
        loaded.ForEach([&](int offset, Unit& unit) { PutOpaque(c, to + offset, unit, key); });
      });
    });
  }
}

/// Tells a reader of this node that this rank's rows in its slot are complete.
template <class Context>
EXPERTD_HD void RaiseRowsFlag(Context& c, int reader) {
  c.team.Announce(c.lane(reader).flags[c.parity()][c.rank()], FlagAfterRows(c.state.step));
}

/// All blocks call this. A rank that has given up may have left rows out, and raises no flag.
template <class Context>
EXPERTD_HD void AnnounceRows(Context& c) {
  AnnounceOnce(c, [&](int reader) {
    if (!c.is_remote(reader) && !LoadRevocation(c.view)) RaiseRowsFlag(c, reader);
  });
}

/// AnnounceRows() as a rare path, which it is on one node.
template <class Team>
EXPERTD_COLD void RaiseRowsFlags(Team team) {
  auto c = ContextOf(team);
  AnnounceRows(c);
}

/// Each block posts the messages of the readers that it has planned for. Those of this node get
/// their flag at the same time, if the rows need one.
template <class Context>
EXPERTD_HD void PostPlanned(Context& c, int first_reader, bool needs_flag) {
  CountStaged(c);
  const int stride = c.team.blocks();
  EXPERTD_ROLLED
  for (int reader = first_reader + c.team.thread() * stride; reader < c.ranks();
       reader += c.team.threads() * stride) {
    if (c.is_remote(reader)) {
      PostMessage(c, reader, Packing::Of(c, Packing::kSent).Before(reader, c.command.tokens));
    } else if (needs_flag && AwaitStaged(c)) {
      RaiseRowsFlag(c, reader);
    }
  }
}

template <class Context>
EXPERTD_HD void SendDispatch(Context& c) {
  auto& team = c.team;
  const Spans& spans = c.inbox().sent;
  const int tokens = c.command.tokens;
  // A batch too large for the inbox is written once, to the outbox, and pulled. The expert layout
  // pushes instead, so that its rows travel before a receive hook is called. So does a group that
  // spans nodes, whose next step may use the outbox while neighbours would still pull from it.
  const bool pushes = ByExpert(c) || kSpansNodes<Context>;
  const uint32_t form = Form::kPresent | (c.may_mark(tokens) ? Form::kMarked
                                          : pushes           ? 0
                                                             : Form::kInOutbox);
  if constexpr (kSpansNodes<Context>) PackTokens(c);
  // The last blocks plan for the readers. The closing block plans only if the others are too few.
  const int first_reader = c.closes() ? team.blocks() - 1 : team.blocks() - 2 - team.block();
  EXPERTD_ROLLED
  for (int reader = first_reader; reader < c.ranks(); reader += team.blocks()) {
    if (EXPERTD_RARELY(reader != first_reader)) ClearTile(team, false);
    PostRouting(c, reader, form);
  }
  Turn turn = Turn::First(team, c.movers(c.ranks() + 1), spans);
  if (CastsToFp8(c.shape().format)) {
    EXPERTD_ROLLED
    for (; turn.row < tokens; turn = turn.Next(spans)) CastAndSend(c, form, turn);
  } else {
    EXPERTD_ROLLED
    for (; turn.row < tokens; turn = turn.Next(spans)) CopyAndSend(c, form, turn);
  }
  const bool needs_flag = EXPERTD_RARELY((form & Form::kMarked) == 0);
  if constexpr (kSpansNodes<Context>) {
    if (c.admitted()) PostPlanned(c, first_reader, needs_flag);
  } else if (needs_flag && c.admitted()) {
    RaiseRowsFlags(team);
  }
}

}  // namespace expertd::low_latency
