// The send half of a low-latency dispatch. A row goes to the place of its token, so it need not wait
// for the plan, which one block for each reader makes meanwhile.
#pragma once

#include "kernels/low_latency/header.h"
#include "kernels/protocol/tile.h"

namespace expertd::low_latency {

/// What one id of a token means to a reader, as it travels in a packet. All zeros lead nowhere.
struct Choice {
  /// The token's number among the source's entries at the reader, or -1 if it does not go there.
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
  /// The column's count before the token, which may be the one behind the tile's last.
  EXPERTD_HD int Before(int token, int column) const {
    const Unit bits = bitmap[column];
    auto count = static_cast<int>(running[column]);
    Unrolled<kTileWords>([&](int word) {
      const int below = Max(token - 32 * word, 0);
      count += PopCount(below >= 32 ? bits.words[word] : bits.words[word] & BitsBelow(below));
    });
    return count;
  }
};

/// A reader's experts, and the tokens of one tile.
struct TileOfReader {
  int reader;
  int first_expert;
  int experts;
  int first_id;
  int ids;
};

/// Sets the tile's bits. The token layout needs no positions, and counts an expert as often as it is
/// named.
template <class Context>
EXPERTD_HD void MarkTile(Context& c, const Tile& tile, const TileOfReader& of) {
  ForEach(c.team, of.ids, [&](int i) {
    const int64_t id = LoadId(c, of.first_id + i);
    if (c.command.buffers[kWeights] != 0) {
      c.team.Prefetch(c.command.buffer(kWeights) + (of.first_id + i) * sizeof(float));
    }
    if (EXPERTD_RARELY(!InRange(id + 1, c.shape().experts + 1))) {
      BlockMax(c.block.first_bad, ~static_cast<uint32_t>(of.first_id + i));
    }
    if (!InRange(id - of.first_expert, of.experts)) return;
    const int expert = static_cast<int>(id) - of.first_expert;
    const int token = c.geometry.by_topk.Into(i);
    tile.Set(token, of.experts);
    c.by_token() ? void(BlockAdd(tile.running[expert], 1)) : tile.Set(token, expert);
  });
}

/// Posts the Choice of each id of the tile, and notes in the handle where each id has gone.
template <class Context>
EXPERTD_HD void PostTile(Context& c, const Tile& tile, const TileOfReader& of, bool posts) {
  const float* weights = c.command.template buffer<float>(kWeights);
  Sent* sent = InHandle<Sent>(c, c.geometry.handle.sent) + of.first_id;
  Unit* packets = c.inbox_to(of.reader) + c.inbox().routing + of.first_id;
  ForEach(c.team, of.ids, [&](int i) {
    const int64_t id = LoadId(c, of.first_id + i);
    const int token = c.geometry.by_topk.Into(i);
    const bool here = InRange(id - of.first_expert, of.experts);
    const int expert = here ? static_cast<int>(id) - of.first_expert : -1;
    const Choice choice{tile.Has(token, of.experts) ? tile.Before(token, of.experts) : -1, expert,
                        tile.Before(token, Max(expert, 0)),
                        weights != nullptr ? weights[of.first_id + i] : 0.0F};
    if (posts) c.team.Put(packets[i], choice.Pack(c.state.step));
    if (here) sent[i] = {static_cast<int32_t>(id), choice.entry};
    if (of.reader == c.rank() && !InRange(id, c.shape().experts)) sent[i] = {-1, -1};
  });
}

template <class Team>
EXPERTD_COLD void PostBadId(Team team, const View& view, const Command& command,
                            const Geometry& geometry, Shared& shared, int reader) {
  auto c = Context<Team, Op::kDispatch>::For(team, view, command, command, geometry, shared);
  PostFault(c, reader, BadIdFault(c, shared.first_bad));
}

/// Plans the batch for one reader, and posts its routing, its totals and the opening. The whole
/// block calls this. Prepare() has cleared the tile for the block's first reader.
template <class Context>
EXPERTD_HD void PostRouting(Context& c, int reader, uint32_t form, bool cleared) {
  auto& team = c.team;
  const Tile tile{reinterpret_cast<Unit*>(c.block.words),
                  c.block.words + Shared::Tables::For(c.geometry, c.ranks()).running};
  const int ids = c.command.tokens * c.shape().topk;
  const int tile_ids = kTileTokens * c.shape().topk;
  TileOfReader of{reader, c.geometry.experts.first(reader), c.geometry.experts.count(reader)};
  bool posts = true;
  EXPERTD_ROLLED
  do {
    if (EXPERTD_RARELY(!cleared)) {
      team.Sync();
      ForEach(team, of.experts + 1, [&](int column) {
        tile.running[column] = of.first_id == 0 ? 0 : tile.Before(kTileTokens, column);
        tile.bitmap[column] = {};
      });
      team.Sync();
    }
    cleared = false;
    of.ids = Min(tile_ids, ids - of.first_id);
    MarkTile(c, tile, of);
    if (!c.admitted()) return;
    posts = !c.skips(reader);
    team.Sync();
    PostTile(c, tile, of, posts);
  } while ((of.first_id += tile_ids) < ids);
  if (!posts) return;
  ForEachOnLastThreads(team, of.experts + 1, [&](int column) {
    team.Put(c.inbox_to(reader)[InboxLayout::kHeaderPackets + column],
             Packet::Make(c.state.step, tile.Before(kTileTokens, column)));
  });
  if (team.thread() != team.threads() / 2) return;
  if (EXPERTD_RARELY(c.block.first_bad != 0)) {
    return PostBadId(c.team, c.view, c.given, c.geometry, c.block, reader);
  }
  PostOpening(c, reader, Opening::For(form, c.command.tokens));
}

/// Calls send(row) with the token's row at each rank that has any of its experts, once for each.
/// `ids` are the low halves of the token's: one that is out of range fails the step in any case.
template <class Context, class Ids, class Send>
EXPERTD_HD void ForEachReader(Context& c, uint32_t form, int token, const Ids& ids, Send send) {
  const int topk = c.shape().topk;
  typename Context::template PerId<int> ranks{};
  c.team.ForIds(topk, [&](int k) {
    const int rank = (form & Form::kInOutbox) != 0 ? c.rank() : c.geometry.experts.rank_of(ids[k]);
    ranks[k] = static_cast<uint32_t>(ids[k]) < static_cast<uint32_t>(c.shape().experts) ? rank : -1;
  });
  const auto alike = c.team.IdsAlike(topk, ranks);
  const uint32_t readers = c.team.IdsWhere(
      topk, [&](int k) { return ranks[k] >= 0 && (alike[k] & BitsBelow(k)) == 0 && !c.skips(ranks[k]); });
  if (!c.admitted()) return;
  Unit* const row = c.rows_to(0, (form & Form::kMarked) != 0) + token * c.inbox().row_stride;
  const uint64_t window_units = c.view.window_bytes / sizeof(Unit);
  EXPERTD_ROLLED
  for (uint32_t rest = readers; rest != 0; rest &= rest - 1) {
    send(row + static_cast<uint32_t>(ranks.Of(LowestBit(rest))) * window_units);
  }
}

template <class Context>
EXPERTD_HD auto LoadLowIds(Context& c, int token) {
  const int words = c.command.id_type == IdType::kInt64 ? 2 : 1;
  typename Context::template PerId<int> ids{};
  c.team.ForIds(c.shape().topk, [&](int k) {
    ids[k] = c.command.template buffer<int32_t>(kIds)[(token * c.shape().topk + k) * words];
  });
  return ids;
}

/// Casts and sends kCount pieces of a token. Each gives one unit of scales.
template <int kCount, class Context>
EXPERTD_HD void CastAndSend(Context& c, uint32_t form, int token, int first) {
  auto& team = c.team;
  const std::byte* row = c.command.buffer(kX) + int64_t{token} * c.geometry.x_stride;
  const uint32_t key = (form & Form::kMarked) != 0 ? kMarkKey : 0;
  const int units = c.inbox().value_units;
  const auto ids = LoadLowIds(c, token);
  ForEachLane(team, [&](int lane) {
    decltype(team.LoadToCast(row, 0, 0)) loaded[kCount];
    Cast casts[kCount];
    Unrolled<kCount>([&](int i) {
      loaded[i] = team.LoadToCast(row, first + i * kPieceUnits + lane, c.shape().hidden);
    });
    Unrolled<kCount>([&](int i) {
      casts[i] = team.CastUnit(loaded[i], c.shape().format == Format::kCastFp8Pow2);
    });
    ForEachReader(c, form, token, ids, [&](Unit* to) {
      Unrolled<kCount>([&](int i) {
        const int unit = first + i * kPieceUnits + lane;
        if (unit >= units) return;
        PutComputed(c, to + unit, casts[i].values, key);
        if (lane == 0) PutComputed(c, to + units + unit / kPieceUnits, casts[i].scales, key);
      });
    });
  });
}

/// Loads a unit that is no aligned 16 bytes of `x`: scales, or values of a row of single bytes that
/// is an odd multiple of 8 bytes long, or as far from the next.
template <class Context>
EXPERTD_HD Unit GatherUnit(const Context& c, const std::byte* row, int token, int unit) {
  const Geometry& g = c.geometry;
  const bool scales = unit >= c.inbox().value_units;
  const auto* from = scales ? c.command.template buffer<uint32_t>(kXScales) +
                                  int64_t{token} * g.x_scale_row_stride
                            : reinterpret_cast<const uint32_t*>(row);
  const int first = 4 * (scales ? unit - c.inbox().value_units : unit);
  Unit value{};
  Unrolled<4>([&](int i) {
    if (first + i >= (scales ? g.scale_words : g.row_bytes / 4)) return;
    value.words[i] = from[int64_t{first + i} * (scales ? g.x_scale_word_stride : 1)];
  });
  return value;
}

/// Sends kCount pieces of a token as they are. Any scales follow the values.
template <int kCount, class Context>
EXPERTD_HD void CopyAndSend(Context& c, uint32_t form, int token, int first) {
  const Geometry& g = c.geometry;
  const std::byte* row = c.command.buffer(kX) + int64_t{token} * g.x_stride;
  const uint32_t key = (form & Form::kMarked) != 0 ? kMarkKey : 0;
  const int end = c.inbox().value_units + c.inbox().scale_units;
  const int aligned = ((g.x_stride | g.row_bytes) & 8) != 0 ? 0 : c.inbox().value_units;
  const auto ids = LoadLowIds(c, token);
  ForEachLane(c.team, [&](int lane) {
    Run<kCount> run{nullptr, end - first - lane, {}};
    run.ForEach([&](int offset, Unit& value) {
      const int unit = first + lane + offset;
      value = EXPERTD_RARELY(unit >= aligned) ? GatherUnit(c, row, token, unit)
                                              : c.team.Load(row + unit * sizeof(Unit));
    });
    ForEachReader(c, form, token, ids, [&](Unit* to) {
      run.ForEach([&](int offset, Unit& value) { PutOpaque(c, to + first + lane + offset, value, key); });
    });
  });
}

/// Whether the block plans for any reader. The last blocks do, but for the closing one.
template <class Team>
EXPERTD_HD int FirstReader(Team& team) {
  const int reader = team.blocks() - 2 - team.block();
  return reader < 0 ? team.blocks() - 1 : reader;
}

template <class Context>
EXPERTD_HD void SendDispatch(Context& c) {
  const InboxLayout& inbox = c.inbox();
  const int tokens = c.command.tokens;
  // A batch beyond the inbox is written once and pulled, unless hooks may want it on its way.
  const uint32_t form = Form::kPresent | (c.may_mark(tokens) ? Form::kMarked
                                          : ByExpert(c)      ? 0
                                                             : Form::kInOutbox);
  if (c.closes() && c.admitted()) PostHeaders(c, {});
  EXPERTD_ROLLED
  for (int reader = FirstReader(c.team); reader < c.ranks(); reader += c.team.blocks()) {
    PostRouting(c, reader, form, reader < c.team.blocks());
  }
  const int blocks = c.movers(c.ranks() + 1);
  if (c.geometry.x_value_bytes != c.geometry.value_bytes) {
    ForEachRun<LL_DS>(c, blocks, tokens, inbox.value_units, 0, [&](auto pieces, int token, int first) {
      CastAndSend<decltype(pieces)::value>(c, form, token, first);
    });
  } else {
    ForEachRun<4>(c, blocks, tokens, inbox.value_units + inbox.scale_units, 0,
                  [&](auto pieces, int token, int first) {
                    CopyAndSend<decltype(pieces)::value>(c, form, token, first);
                  });
  }
  if (EXPERTD_RARELY((form & Form::kMarked) == 0) && c.admitted()) {
    RaiseFlagsTo(c, FlagAfterRows(c.state.step));
  }
}

}  // namespace expertd::low_latency
