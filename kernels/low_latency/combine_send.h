// The send half of a low-latency combine: the experts' rows go back to the owners of their tokens.
//
// A rank that has several rows for a token sends fewer bytes if it sums them first, for which it
// needs the owner's weights. A fused call waits for the weights. A send half waits only briefly,
// and sends unsummed rows to owners that are late. So the last rank to arrive, which sets the pace,
// always sums. An owner forms the same parts from unsummed rows, so the result is bit-identical.
//
// Owners on other nodes get unsummed rows, and those go first, to keep the network busy.
#pragma once

#include "kernels/low_latency/dispatch_send.h"
#include "kernels/protocol/combine.h"

namespace expertd::low_latency {

/// If no rank has more tokens than this, a send half sends unsummed rows without awaiting weights.
constexpr int kMaxTokensSentAsRows = 4;

/// How long a send half waits for weights: about half of what sending every row would cost.
EXPERTD_HD uint64_t PatienceNs(int largest_batch, int hidden) {
  constexpr uint32_t kLeastNs = 3000;
  return kLeastNs + static_cast<uint32_t>(largest_batch * hidden) / 128;
}

/// How this rank returns rows. Every block works it out for itself, from the handle.
struct Returns {
  int largest_batch;
  /// The Form of this rank's rows if they are summed, and if they are not.
  uint32_t summed;
  uint32_t unsummed;
  /// Whether the rank sums for every owner, and whether the closing block decides for each owner.
  bool sums;
  bool decides;
  /// The closing block's decision: a bit for each owner that gets unsummed rows.
  Packet late;
  /// The owner of the first of those bits.
  int first_local;

  template <class Context>
  EXPERTD_HD static Returns For(const Context& c) {
    const int most =
        Min<uint32_t>(InHandle<HandleHeader>(c, 0)->largest_batch, c.shape().max_tokens);
    const auto form = [&](int rows) {
      return Form::kPresent | (c.may_mark(most * rows) ? Form::kMarked : 0);
    };
    const bool has_parts = !c.by_token() && !RoundsOnce(c);
    return {most,
            form(1) | Form::kSummed,
            form(c.geometry.unsummed_rows),
            c.by_token() || (has_parts && c.fused()),
            has_parts && !c.fused() && most > kMaxTokensSentAsRows,
            {},
            c.first_local()};
  }
  /// The same for the owners of other nodes.
  template <class Context>
  EXPERTD_HD Returns InMessages(const Context& c) const {
    return {largest_batch, MessageForm(c), MessageForm(c), c.by_token()};
  }

  EXPERTD_HD bool sums_for(int owner) const {
    const uint32_t bit = owner - first_local;
    const uint32_t bits = bit < 32 ? late.first() : bit < 64 ? late.second() : late.small();
    return sums || (decides && (bits >> bit % 32 & 1) == 0);
  }
  EXPERTD_HD uint32_t form(int owner) const { return sums_for(owner) ? summed : unsummed; }
  /// Whether any owner's rows go behind a flag.
  EXPERTD_HD bool needs_flag() const {
    const bool all_sum = sums || (decides && (late.first() | late.second() | late.small()) == 0);
    return ((all_sum ? summed : unsummed) & Form::kMarked) == 0;
  }
};

/// The weight of the id at `index`, where the ids of any token have changed.
template <class Team>
EXPERTD_COLD float WeightAfterAnyChange(Team team, int index) {
  const auto c = ContextOf(team);
  const GivenIds given = GivenIdsOf(c);
  return WeightOf(given, index, IsExpanded(c), given.ids != nullptr && HasChanged(given, index));
}

/// Whether the combine's id at `index` is not that of the dispatch, which was `expert`.
template <class Context>
EXPERTD_HD bool Differs(const Context& c, int index, int expert) {
  return c.command.buffers[kIds] != 0 && LoadId32(c, index) != expert;
}

/// The weight of the id at `index`, unless it has changed or repeats an expanded row.
template <class Context>
EXPERTD_HD float PlainWeight(const Context& c, int index) {
  const float* weights = c.template buffer<float>(kWeights);
  return weights == nullptr ? 1.0F : ByExpert(c) ? Counted(weights[index]) : weights[index];
}

/// Posts the weight of each of this rank's ids to the rank of its expert. One block calls this.
template <class Context>
EXPERTD_HD void PostWeights(Context& c) {
  const Sent* sent = InHandle<Sent>(c, c.geometry.handle.sent);
  const int ids = c.command.tokens * c.shape().topk;
  // Callers nearly always give the ids of the dispatch, and then no thread need read a whole token.
  bool changed = false;
  if (c.command.buffers[kIds] != 0) {
    ForEach(c.team, ids, [&](int i) { changed |= Differs(c, i, sent[i].expert); });
    changed = c.team.SyncAny(changed);
  }
  ForEach(c.team, ids, [&](int i) {
    const int expert = sent[i].expert;
    float weight = PlainWeight(c, i);
    if (IsExpanded(c) && c.command.buffers[kWeights] == 0) {
      EXPERTD_ROLLED
      for (int earlier = c.geometry.by_topk.Into(i) * c.shape().topk; earlier < i; ++earlier) {
        if (sent[earlier].expert == expert) weight = 0.0F;
      }
    }
    if (EXPERTD_RARELY(changed)) weight = WeightAfterAnyChange(c.team, i);
    if (!InRange32(expert, c.shape().experts) || !c.admitted()) return;
    const int reader = c.geometry.experts.rank_of(expert);
    if (c.is_remote(reader) || c.skips(reader)) return;
    c.team.Put(c.inbox_to(reader)[c.inbox().routing + i],
               Packet::Make(c.state.step, BitCast<uint32_t>(weight)));
  });
}

/// Finds the owners whose headers do not come soon, or do not agree, and tells the rank's other
/// blocks in LaneControl::late. An owner posts its weights along with its header.
template <class Context>
EXPERTD_HD void FindLateOwners(Context& c, const HandleHeader& handle, Returns& returns) {
  auto& team = c.team;
  uint32_t* late = c.block.late;
  const uint64_t deadline = team.Now() + PatienceNs(returns.largest_batch, c.shape().hidden);
  ForEachHeaderPacket(c, [&](int owner, int packet) {
    if (c.is_remote(owner)) return;
    const uint32_t bit = owner - c.first_local();
    const auto came = [&](const Packet& theirs) {
      return theirs.is_of(c.state.step) && AreEqual(theirs, {HeaderPacket(c, handle, packet)});
    };
    EXPERTD_ROLLED
    while (!came({team.Get(c.inbox_from(owner)[packet])})) {
      // A rank is never late for itself, however slow its stores are.
      if (team.Now() >= deadline && owner != c.rank())
        return void(BlockOr(late[bit / 32], uint32_t{1} << bit % 32));
      team.Pause(0);
    }
  });
  team.Sync();
  returns.late = {Packet::Make(c.state.step, late[0], late[1], late[2])};
  if (team.thread() == 0) team.Put(c.control().late, returns.late.unit);
}

template <class Team>
EXPERTD_COLD void PostBadHandle(Team team, bool remote) {
  auto c = ContextOf(team);
  HandleHeader handle;
  const Fault fault = OpenHandle(c, handle);
  ForEach(team, c.ranks(), [&](int owner) {
    if (c.is_remote(owner) == remote && !c.skips(owner)) PostFault(c, owner, fault);
  });
}

/// Posts the openings for the owners of this node, or for those that are `remote`. The closing
/// block calls this after checking the handle and posting the headers.
template <class Context>
EXPERTD_HD void OpenReturns(Context& c, const HandleHeader& handle, Returns& returns, bool remote) {
  if (returns.decides) FindLateOwners(c, handle, returns);
  if (EXPERTD_RARELY(c.dispatch < 0)) return PostBadHandle(c.team, remote);
  ForEach(c.team, c.ranks(), [&](int owner) {
    if (c.is_remote(owner) != remote || c.skips(owner)) return;
    PostOpening(
        c, owner,
        Opening::For(returns.form(owner), Min(EntriesFrom(c, owner), c.shape().max_tokens)));
  });
}

/// A single thread, as a team that can check a handle.
struct OneThread {
  /// The check reads back only the last start that it has stored. An array would take more stack
  /// than CUDA reserves, and the launch that enlarges that waits for all running kernels.
  struct Block {
    struct {
      int32_t last;
      EXPERTD_HD int32_t& operator[](int) { return last; }
    } starts;
  };

  EXPERTD_HD static int thread() { return 0; }
  EXPERTD_HD static int threads() { return 1; }
  EXPERTD_HD static bool SyncAny(bool value) { return value; }
};

/// Handles an entry that is out of range. If the handle's header is bad too, the closing block
/// fails the step cleanly. Otherwise an owner would wait for a row in vain, so this breaks the
/// group.
template <class Team>
EXPERTD_COLD void FailOnStrayEntry(Team team) {
  auto c = ContextOf(team);
  OneThread one;
  OneThread::Block block;
  ThreadContext<OneThread, OneThread::Block> alone{one, c.view, c.command, c.geometry, block, {}};
  if (HandleHeader handle; !OpenHandle(alone, handle)) FailCorrupt(c, c.rank());
}

/// One token's visit to this rank, as the handle has it.
template <class Context>
struct Entry {
  int number;
  typename Context::template PerId<Received> ids;

  /// Issues the loads of an entry. `number` may be past the last entry.
  EXPERTD_HD static Entry Load(Context& c, int number) {
    const int topk = c.shape().topk;
    const uint64_t received = c.geometry.handle.received;
    Entry entry{number};
    c.team.ForIds(topk, [&](int k) {
      if (number >= c.geometry.entries) return;
      entry.ids[k] = c.by_token()
                         ? Received{InHandle<int32_t>(c, received)[number], k == 0 ? number : -1}
                         : InHandle<Received>(c, received)[number * topk + k];
    });
    return entry;
  }

  /// Returns the number of ranks if there is no such entry.
  EXPERTD_HD int FindOwner(Context& c) const {
    const int32_t* ends = InHandle<int32_t>(c, HandleLayout::kStarts) + 1;
    int owner = 0;
    int first = 0;
    EXPERTD_ROLLED
    do {
      owner += PopCount(c.team.IdsWhere(Min(c.ranks() - first, 32),
                                        [&](int i) { return ends[first + i] <= number; }));
    } while (EXPERTD_RARELY((first += 32) < c.ranks()));
    return owner;
  }
};

/// What a warp knows of the entry that it returns.
template <class Context>
struct Return {
  int owner;
  int token;
  uint32_t form;
  /// A bit for each id whose row is read, and the row of each.
  uint32_t used;
  typename Context::template PerId<int> rows;
  typename Context::template PerId<float> weights;
  bool has_weights;
  /// The place of its first row in a message.
  int packed;

  /// The place of its first row at the owner.
  EXPERTD_HD uint32_t place(const Context& c, bool sums) const {
    return c.is_remote(owner) ? packed : sums ? token : token * c.geometry.unsummed_rows;
  }

  /// Returns false if anything is out of range.
  EXPERTD_HD bool Plan(Context& c, const Returns& returns, const Entry<Context>& entry) {
    const int topk = c.shape().topk;
    typename Context::template PerId<int> tokens{};
    c.team.ForIds(topk, [&](int k) {
      rows[k] = entry.ids[k].row;
      tokens[k] = entry.ids[k].token;
    });
    token = tokens.Of(0);
    form = returns.form(owner);
    used = c.team.IdsWhere(topk, [&](int k) { return rows[k] >= 0; });
    const uint32_t stray = c.team.IdsWhere(topk, [&](int k) {
      return static_cast<uint32_t>(rows[k]) + 1 > static_cast<uint32_t>(c.geometry.rows);
    });
    if (!returns.sums_for(owner)) {
      const auto alike = c.team.IdsAlike(topk, rows);
      used &= c.team.IdsWhere(topk, [&](int k) { return (alike[k] & BitsBelow(k)) == 0; });
      if (PopCount(used) > c.geometry.unsummed_rows) return false;
    }
    if (c.is_remote(owner)) {
      const int index = entry.number - InHandle<int32_t>(c, HandleLayout::kStarts)[owner];
      if (!InRange32(index, returns.largest_batch)) return false;
      packed = c.by_token() ? index : Packing::Of(c, Packing::kSent).Before(owner, index * topk);
    }
    return used != 0 && stray == 0 && InRange32(token, returns.largest_batch);
  }
};

/// Sends the `x_weights` that belong to an entry.
template <class Context>
EXPERTD_HD void ReturnRowWeights(Context& c, const Return<Context>& to, int entry) {
  const int topk = c.shape().topk;
  const float* from = c.template buffer<float>(kXWeights);
  const InboxLayout& inbox = c.inbox();
  const uint32_t first =
      c.is_remote(to.owner)
          ? inbox.message_rows() + to.packed * inbox.row_stride + inbox.row_packets()
          : inbox.row_weights + to.token * topk;
  c.team.ForIds(topk, [&](int k) {
    if (!c.team.OwnsId(k) || (!c.by_token() && to.rows[k] < 0)) return;
    const float weight = from[c.by_token() ? entry * topk + k : to.rows[k]];
    c.team.Put(c.inbox_to(to.owner)[first + k],
               Packet::Make(c.state.step, BitCast<uint32_t>(weight)));
  });
}

/// Waits for the weights of a token's `used` ids, and returns whether they have come.
template <class Team>
EXPERTD_COLD bool AwaitWeightsSlowly(Team team, int owner, int token, uint32_t used) {
  auto c = ContextOf(team);
  const Unit* packets = c.inbox_from(owner) + c.inbox().routing + token * c.shape().topk;
  return team.AllIds(c.shape().topk, [&](int k) {
    return (used >> k & 1) == 0 || AwaitPacketSlowly(team, owner, packets + k).is_of(c.state.step);
  });
}

/// Sends a warp lane's units of the local experts' rows for a token, from the unit `first` on:
/// their weighted sum in the order of the ids, or each distinct row. The weights are awaited while
/// the first rows load. If the weights are late, nothing is sent and the result is false.
template <class Context>
EXPERTD_HD bool ReturnUnits(Context& c, Return<Context>& entry, bool sums, int first) {
  constexpr int kCount = RunPieces::kReturn;
  constexpr int kRows = 3;
  auto& team = c.team;
  const int topk = c.shape().topk;
  const int left = c.inbox().value_units - first;
  const bool marked = (entry.form & Form::kMarked) != 0;
  const uint32_t key = marked ? kMarkKey : 0;
  const uint32_t stride = c.inbox().row_stride;
  const std::byte* const x = Whole(c.buffer(kX) + first * sizeof(Unit));
  const auto places = [&](uint32_t row) {
    return c.rows_to(entry.owner, marked) + (row * stride + first);
  };
  uint32_t row = entry.place(c, false);
  typename Context::Eight parts[kCount];
  EXPERTD_ROLLED
  for (uint32_t ids = entry.used; ids != 0;) {
    Run<kCount> runs[kRows];
    const std::byte* from[kRows];
    uint32_t rest = ids;
    Unrolled<kRows>([&](int n) {
      runs[n].left = rest != 0 ? left : 0;
      from[n] = Whole(x + int64_t{entry.rows.Of(LowestBit(rest) % 32)} * c.geometry.x_stride);
      rest &= rest - 1;
    });
    Unrolled<kRows * kCount>([&](int i) {
      const int n = i / kCount;
      const int offset = i % kCount * kPieceUnits;
      runs[n].units[i % kCount] =
          team.LoadOnceIf(offset < runs[n].left, from[n] + offset * sizeof(Unit));
    });
    if (sums && !entry.has_weights) {
      const Unit* packets = c.inbox_from(entry.owner) + (c.inbox().routing + entry.token * topk);
      const auto came = [&](int k) {
        const Packet packet{team.Get(packets[k])};
        entry.weights[k] = BitCast<float>(packet.first());
        return entry.rows[k] < 0 || packet.is_of(c.state.step);
      };
      if (EXPERTD_RARELY(!PollBriefly(team, [&] { return team.AllIds(topk, came); }))) return false;
      entry.has_weights = true;
    }
    Unrolled<kRows>([&](int n) {
      if (ids == 0) return;
      if (!sums) {
        Unit* const to = places(row++);
        runs[n].ForEach([&](int offset, Unit& unit) { PutTerm(c, to + offset, unit, key); });
      } else if (const float weight = entry.weights.Of(LowestBit(ids)); !IsLeftOut(weight)) {
        Unrolled<kCount>([&](int i) { parts[i].Add(weight, runs[n].units[i]); });
      }
      ids &= ids - 1;
    });
  }
  if (!sums) return true;
  Unit* const to = places(entry.place(c, true));
  Unrolled<kCount>([&](int i) {
    if (i * kPieceUnits < left) PutComputed(c, to + i * kPieceUnits, parts[i].Rounded(), key);
  });
  return true;
}

/// Copies a warp lane's units of a `row` of `x`, from the unit `first` on, to a `place` among the
/// owner's rows.
template <class Context>
EXPERTD_HD void PushUnits(Context& c, int owner, uint32_t form, int row, int place, int first) {
  const bool marked = (form & Form::kMarked) != 0;
  const std::byte* from =
      Whole(c.buffer(kX) + int64_t{row} * c.geometry.x_stride + first * sizeof(Unit));
  Run<RunPieces::kPush> run{c.inbox().value_units - first};
  Unrolled<RunPieces::kPush>([&](int i) {
    run.units[i] =
        c.team.LoadOnceIf(i * kPieceUnits < run.left, from + i * kPieceUnits * sizeof(Unit));
  });
  Unit* const to = Whole(c.rows_to(owner, marked) + (place * c.inbox().row_stride + first));
  run.ForEach(
      [&](int offset, Unit& unit) { PutTerm(c, to + offset, unit, marked ? kMarkKey : 0); });
}

/// Whether the rank's own rows stay in `x`, where its receive half reads them.
template <class Context>
EXPERTD_HD bool KeepsOwnRows(const Context& c) {
  return c.by_token() && c.sends() && c.fused() && c.command.in_place == 0;
}

/// Returns false if the entry is past the last one, or is out of range, which also sets `stray`.
/// Its owner must be on another node if and only if it is `remote`.
template <class Context>
EXPERTD_HD bool ReturnSpan(Context& c, const Returns& returns, const Entry<Context>& entry,
                           const Turn& turn, bool remote, bool& stray) {
  auto& team = c.team;
  Return<Context> to{entry.FindOwner(c)};
  if (to.owner == c.ranks() || !c.admitted()) return false;
  if (EXPERTD_RARELY(c.is_remote(to.owner) != remote || !to.Plan(c, returns, entry))) {
    stray = true;
    return false;
  }
  if (EXPERTD_RARELY(c.has_masked) && team.IdsWhere(1, [&](int) { return c.skips(to.owner); }) != 0)
    return true;
  const int begin = turn.first(c.inbox().sent);
  const int end = turn.end(c.inbox().sent, c.inbox().value_units);
  // Nothing goes to an owner whose weights never come.
  bool done = KeepsOwnRows(c) && to.owner == c.rank();
  const int step = (c.by_token() ? RunPieces::kPush : RunPieces::kReturn) * kPieceUnits;
  EXPERTD_ROLLED
  for (int run = begin; run < end && !done; run += step) {
    ForEachLane(team, [&](int lane) {
      if (c.by_token()) {
        return PushUnits(c, to.owner, to.form, entry.number, to.place(c, true), run + lane);
      }
      EXPERTD_ROLLED
      while (!done && EXPERTD_RARELY(!ReturnUnits(c, to, returns.sums_for(to.owner), run + lane))) {
        done = !AwaitWeightsSlowly(team, to.owner, to.token, to.used);
      }
    });
  }
  if (EXPERTD_RARELY(c.command.buffers[kXWeights] != 0) && begin == 0)
    ReturnRowWeights(c, to, entry.number);
  return true;
}

template <class Team>
EXPERTD_COLD Packet AwaitDecisionSlowly(Team team) {
  auto c = ContextOf(team);
  Packet late{};
  const auto came = [&] { return (late = {team.Get(c.control().late)}).is_of(c.state.step); };
  if (const Revocation given_up = Await(team, c.view, c.command.lane, -1, came))
    c.Fail(given_up.fault());
  return late;
}

template <class Context>
EXPERTD_HD Packet PollDecision(Context& c) {
  Packet late;
  const auto came = [&] { return (late = {c.team.Get(c.control().late)}).is_of(c.state.step); };
  return EXPERTD_RARELY(!PollBriefly(c.team, came)) ? AwaitDecisionSlowly(c.team) : late;
}

/// Returns what FindLateOwners() has found, alike for the whole block. Across nodes, warps come
/// here at different times, and each waits for itself.
template <class Context>
EXPERTD_HD Packet AwaitDecision(Context& c) {
  if constexpr (kSpansNodes<Context>) {
    Packet late{};
    const uint32_t first = c.team.OnOneLane([&] { return (late = PollDecision(c)).first(); });
    const uint32_t second = c.team.OnOneLane([&] { return late.second(); });
    return {
        Packet::Make(c.state.step, first, second, c.team.OnOneLane([&] { return late.small(); }))};
  }
  if (c.team.thread() == 0) c.block.decision = PollDecision(c).unit;
  c.team.Sync();
  return {c.block.decision};
}

/// Whether a warp of a group on one node is likely to have several spans to sum. The token layout
/// only copies, and is slower with what this turns on.
template <class Context>
EXPERTD_HD bool TakesTurns(const Context& c) {
  constexpr int kMostTokensOfOneTurn = 32;
  return !kSpansNodes<Context> && !c.by_token() && c.command.tokens > kMostTokensOfOneTurn;
}

/// The order in which a rank returns its entries. The handle has them by owner.
///
/// Across nodes, those of other nodes come first. On one node, a rank that TakesTurns() begins with
/// its own and goes round. So the ranks do not all write to one owner at once, or all wait for the
/// weights of the same one.
struct EntryOrder {
  int first_local;
  int remote;
  int all;

  template <class Context>
  EXPERTD_HD static EntryOrder Of(const Context& c) {
    const int most = Min(c.geometry.entries, c.ranks() * c.shape().max_tokens);
    const auto start = [&](int owner, int least) {
      return Min(Max(InHandle<int32_t>(c, HandleLayout::kStarts)[owner], least), most);
    };
    if (!kSpansNodes<Context>) {
      if (!TakesTurns(c)) return {0, 0, most};
      const int own = start(c.rank(), 0);
      return {own, 0, start(c.ranks(), own)};
    }
    const int begin = start(c.first_local(), 0);
    const int end = start(c.first_local() + c.view.locals(), begin);
    const int all = start(c.ranks(), end);
    return {begin, all - (end - begin), all};
  }

  /// The number of the entry whose turn is `index`, among the remote ones or among the rest.
  EXPERTD_HD int number(int index, bool is_remote) const {
    if (!is_remote) {
      const int number = first_local + (index - remote);
      return number < all ? number : number - all;
    }
    return index < first_local ? index : index + (all - remote);
  }
};

template <class Context>
EXPERTD_HD Turn FirstReturn(Context& c) {
  return Turn::First(c.team,
                     c.movers(!kSpansNodes<Context> && (c.by_token() || RoundsOnce(c)) ? 1 : 2),
                     c.inbox().sent);
}

/// Starts a span's rows on their way from memory: for the time that a warp takes to find their
/// places in a Packing or, on one node, to return the span before.
template <class Context>
EXPERTD_HD void PrefetchSpan(Context& c, const Entry<Context>& entry, const Turn& turn) {
  constexpr int kUnitBytes = sizeof(Unit);
  const int begin = turn.first(c.inbox().sent);
  const int end = turn.end(c.inbox().sent, c.inbox().value_units);
  c.team.ForIds(c.shape().topk, [&](int k) {
    const int row = entry.ids[k].row;
    if (!InRange32(row, c.geometry.rows)) return;
    c.team.PrefetchOnce(c.buffer(kX) + int64_t{row} * c.geometry.x_stride + begin * sizeof(Unit),
                        (end - begin) * kUnitBytes);
  });
}

/// Sends the warp's spans of the `remote` entries or of the rest, from `turn` on, and returns its
/// next turn. The first loads are under way while it calls prepare(), which may complete `returns`.
template <class Context, class Prepare>
EXPERTD_HD Turn ReturnEntries(Context& c, const Returns& returns, bool remote, Turn turn,
                              Prepare prepare) {
  const EntryOrder order = EntryOrder::Of(c);
  const int end = remote ? order.remote : order.all;
  auto entry = Entry<Context>::Load(c, order.number(turn.row, remote));
  if (kSpansNodes<Context> && turn.row < end) PrefetchSpan(c, entry, turn);
  prepare();
  bool stray = false;
  EXPERTD_ROLLED
  while (turn.row < end) {
    const Turn next = turn.Next(c.inbox().sent);
    const auto ahead = Entry<Context>::Load(c, order.number(next.row, remote));
    if (TakesTurns(c) && next.row < end) PrefetchSpan(c, ahead, next);
    if (!ReturnSpan(c, returns, entry, turn, remote, stray)) {
      turn.row = Turn::kNoRow;
      break;
    }
    turn = next;
    entry = ahead;
    if (kSpansNodes<Context> && turn.row < end) PrefetchSpan(c, entry, turn);
  }
  if (EXPERTD_RARELY(stray)) FailOnStrayEntry(c.team);
  return turn;
}

/// Notes in the Packing the distinct rows of each entry from another node. It ends in a barrier.
template <class Context>
EXPERTD_HD void PackEntries(Context& c, int largest_batch) {
  const Packing packing = Packing::Of(c, Packing::kSent);
  const int32_t* starts = InHandle<int32_t>(c, HandleLayout::kStarts);
  const int topk = c.shape().topk;
  ForEach(c.team, c.ranks() * largest_batch, [&](int i) {
    const int index = c.geometry.by_ranks.Into(i);
    const int owner = i - index * c.ranks();
    const int64_t number = int64_t{starts[owner]} + index;
    if (!c.is_remote(owner) || !InRange(number, Min(Max(starts[owner + 1], 0), c.geometry.entries)))
      return;
    const Received* ids = InHandle<Received>(c, c.geometry.handle.received) + number * topk;
    uint32_t rest = 0;
    EXPERTD_ROLLED
    for (int first = 0; first < topk; first += 8) {
      Unrolled<8>([&](int n) {
        if (first + n < topk && ids[first + n].row >= 0) rest |= uint32_t{1} << (first + n);
      });
    }
    // Only the number of an entry's bits matters.
    EXPERTD_ROLLED
    for (int rows = 0; rest != 0 && rows < c.geometry.unsummed_rows; ++rows) {
      const int row = ids[LowestBit(rest)].row;
      packing.Set(owner, index * topk + rows);
      rest &= rest - 1;
      EXPERTD_ROLLED
      for (uint32_t later = rest; later != 0; later &= later - 1) {
        if (ids[LowestBit(later)].row == row) rest &= ~(uint32_t{1} << LowestBit(later));
      }
    }
  });
  c.team.Sync();
}

/// Whether this block posts the weights, and any messages. A large grid gives it no rows to move.
template <class Context>
EXPERTD_HD bool PostsForCombine(const Context& c) {
  return c.team.block() == Max(c.team.blocks() - 2, 0);
}

/// Stages and puts the rows for the owners of other nodes. Returns the warp's next turn.
template <class Context>
EXPERTD_HD Turn SendCombineMessages(Context& c, const HandleHeader& handle, Returns returns) {
  if (c.closes()) OpenReturns(c, handle, returns, true);
  const int largest = returns.largest_batch;
  const Turn next = ReturnEntries(c, returns, true, FirstReturn(c), [&] {
    if (!c.by_token()) PackEntries(c, largest);
  });
  CountStaged(c);
  ForEach(c.team, PostsForCombine(c) ? c.ranks() : 0, [&](int owner) {
    if (!c.is_remote(owner)) return;
    const uint32_t* starts = InHandle<uint32_t>(c, HandleLayout::kStarts) + owner;
    PostMessage(c, owner,
                c.by_token()
                    ? static_cast<int>(Min<uint32_t>(starts[1] - starts[0], largest))
                    : Packing::Of(c, Packing::kSent).Before(owner, largest * c.shape().topk));
  });
  c.team.SyncWarp();
  return next;
}

/// Sends the rows for the owners of this node. The closing block has opened the step, or is about
/// to.
template <class Context>
EXPERTD_HD void SendCombine(Context& c, Returns& returns, Turn turn) {
  ReturnEntries(c, returns, false, turn, [&] {
    if (returns.decides && c.admitted()) returns.late = AwaitDecision(c);
  });
  // Inboxes are small in a group that spans nodes, so there the flag is a usual path.
  if constexpr (kSpansNodes<Context>) {
    if (c.team.SyncAny(returns.needs_flag()) && c.admitted()) AnnounceRows(c);
  } else if (EXPERTD_RARELY(returns.needs_flag()) && c.admitted()) {
    RaiseRowsFlags(c.team);
  }
}

}  // namespace expertd::low_latency
