// The send half of a low-latency combine: the experts' rows go back to the owners of their tokens.
//
// A rank that has several rows for a token sends fewer bytes if it sums them first, for which it
// needs the owner's weights. A fused call waits for those. A send half waits only for a moment, and
// sends each row as it is to an owner that is later than that. So the last rank to arrive, which
// sets the pace, always sums. The owner forms the same parts, so the bits are the same either way.
#pragma once

#include "kernels/low_latency/header.h"
#include "kernels/protocol/combine.h"

namespace expertd::low_latency {

/// With no more tokens than this on any rank, a send half does not ask whether it could sum.
constexpr int kMostTokensSentAsRows = LL_ROWS_TOKENS;

/// How long a send half waits for weights: about half of what sending every row would cost.
EXPERTD_HD uint64_t PatienceNs(int most_tokens, int hidden) {
  return LL_PATIENCE + static_cast<uint32_t>(most_tokens * hidden) / 128;
}

template <class Context>
EXPERTD_HD int RowsOfToken(const Context& c, uint32_t form) {
  return (form & Form::kSummed) != 0 ? 1 : c.geometry.unsummed_rows;
}

/// How this rank returns rows. Every block works it out for itself, from the handle.
struct Returns {
  int most_tokens;
  /// The two Forms that it may take.
  uint32_t summed;
  uint32_t unsummed;
  /// Whether it sums for every owner, and whether the closing block decides that for each.
  bool sums;
  bool decides;

  template <class Context>
  EXPERTD_HD static Returns For(const Context& c, int most_tokens) {
    const int most = Min<int>(Max(most_tokens, 0), c.shape().max_tokens);
    const auto form = [&](int rows) {
      return Form::kPresent | (c.may_mark(most * rows) ? Form::kMarked : 0);
    };
    const bool has_parts = !c.by_token() && !RoundsOnce(c);
    return {most, form(1) | Form::kSummed, form(c.geometry.unsummed_rows),
            c.by_token() || (has_parts && c.receives()),
            has_parts && !c.receives() && most > kMostTokensSentAsRows};
  }
  EXPERTD_HD uint32_t form() const { return sums ? summed : unsummed; }
};

/// Posts the weight of each of this rank's ids to the rank of its expert. One block calls this.
template <class Context>
EXPERTD_HD void PostWeights(Context& c) {
  const GivenIds given = GivenIdsOf(c);
  const int ids = c.command.tokens * c.shape().topk;
  // Callers nearly always give the ids of the dispatch, and then no thread need read a whole token.
  bool changed = false;
  ForEach(c.team, ids, [&](int i) {
    if (given.weights != nullptr) c.team.Prefetch(reinterpret_cast<const std::byte*>(given.weights + i));
    changed |= given.ids != nullptr && given.differs(i);
  });
  changed = c.team.SyncAny(changed);
  ForEach(c.team, ids, [&](int i) {
    const int expert = given.sent[i].expert;
    const float weight = WeightOf(given, i, IsExpanded(c), changed && HasChanged(given, i));
    if (!InRange(expert, c.shape().experts) || !c.admitted()) return;
    const int reader = c.geometry.experts.rank_of(expert);
    if (c.skips(reader)) return;
    c.team.Put(c.inbox_to(reader)[c.inbox().routing + i],
               Packet::Make(c.state.step, BitCast<uint32_t>(weight)));
  });
}

/// Notes in Shared::late each owner whose header has not come soon, or does not agree. An owner
/// posts its weights along with its header. It ends in a barrier.
template <class Context>
EXPERTD_HD void FindLateOwners(Context& c, const HandleHeader& handle, int most_tokens) {
  auto& team = c.team;
  const uint64_t deadline = team.Now() + PatienceNs(most_tokens, c.shape().hidden);
  ForEachHeaderPacket(c, [&](int owner, int packet) {
    if (c.skips(owner)) return;
    Packet theirs{};
    while (!(theirs = {team.Get(c.inbox_from(owner)[packet])}).is_of(c.state.step) &&
           team.Now() < deadline) {
      team.Pause(0);
    }
    if (theirs.is_of(c.state.step) && AreEqual(theirs, {HeaderPacket(c, handle, packet)})) return;
    BlockOr(c.block.late[owner / 32], uint32_t{1} << owner % 32);
  });
  team.Sync();
}

template <class Team>
EXPERTD_COLD void PostBadHandle(Team team, const View& view, const Command& command,
                                const Geometry& geometry, Shared& shared, int owner, Fault fault) {
  auto c = Context<Team, Op::kCombine>::For(team, view, command, command, geometry, shared);
  c.dispatch = -1;
  PostFault(c, owner, fault);
}

/// Posts the headers and the openings. Where it decides how rows return, it tells the rank's other
/// blocks in LaneControl::forms. The closing block calls this, with what is wrong with the handle.
template <class Context>
EXPERTD_HD void OpenReturns(Context& c, const HandleHeader& handle, const Returns& returns,
                            const Fault& fault) {
  PostHeaders(c, handle);
  if (returns.decides) FindLateOwners(c, handle, returns.most_tokens);
  ForEachOnLastThreads(c.team, c.ranks(), [&](int owner) {
    uint32_t form = returns.form();
    if (returns.decides) {
      const uint32_t* late = c.block.late;
      if ((late[owner / 32] >> owner % 32 & 1) == 0) form = returns.summed;
      const uint32_t slowest = (late[0] | late[1] | late[2]) != 0 ? returns.unsummed : returns.summed;
      c.team.Put(c.control().forms[owner], Packet::Make(c.state.step, form, slowest));
    }
    if (c.skips(owner)) return;
    if (EXPERTD_RARELY(fault)) return PostBadHandle(c.team, c.view, c.given, c.geometry, c.block, owner, fault);
    PostOpening(c, owner, Opening::For(form, Min(EntriesFrom(c, owner), c.shape().max_tokens)));
  });
}

/// A single thread, as a team that can check a handle.
struct OneThread {
  struct Block {
    int32_t starts[kMaxNodeRanks + 1];
  };

  EXPERTD_HD static int thread() { return 0; }
  EXPERTD_HD static int threads() { return 1; }
  EXPERTD_HD static bool SyncAny(bool value) { return value; }
};

/// Follows routing in the handle that is out of range. If the closing block finds the handle bad, the
/// step fails in order. Otherwise an owner would wait for a row in vain, so the group is broken.
EXPERTD_COLD void FailOnStrayRouting(const View& view, const Command& command,
                                     const Geometry& geometry, Shared& shared) {
  OneThread team;
  OneThread::Block block;
  ThreadContext<OneThread, OneThread::Block> c{team, view, command, geometry, block, {}};
  if (HandleHeader handle; OpenHandle(c, handle)) return;
  KeepFirstFault(shared, Revoke(view, Revocation::For(Cause::kCorrupt, view.rank, view.rank)).fault());
}

/// One token's visit to this rank, as the handle has it.
template <class Context>
struct Entry {
  int number;
  int owner;
  int token;
  /// A bit for each id that has a row here, and the row of each, or -1.
  uint32_t used;
  typename Context::template PerId<int> rows;

  /// Returns false if anything is out of range.
  EXPERTD_HD bool Load(Context& c, int most_tokens) {
    const int topk = c.shape().topk;
    const int32_t* starts = InHandle<int32_t>(c, HandleLayout::kStarts);
    const uint64_t received = c.geometry.handle.received;
    typename Context::template PerId<int> tokens{};
    c.team.ForIds(topk, [&](int k) {
      const Received id = c.by_token()
                              ? Received{InHandle<int32_t>(c, received)[number], k == 0 ? number : -1}
                              : InHandle<Received>(c, received)[number * topk + k];
      rows[k] = id.row;
      tokens[k] = id.token;
    });
    EXPERTD_ROLLED
    for (int first = 1; first < c.ranks(); first += 32) {
      owner += PopCount(c.team.IdsWhere(Min(c.ranks() - first, 32),
                                        [&](int i) { return starts[first + i] <= number; }));
    }
    token = tokens.Of(0);
    used = c.team.IdsWhere(topk, [&](int k) { return rows[k] >= 0; });
    const uint32_t stray = c.team.IdsWhere(topk, [&](int k) {
      return static_cast<uint32_t>(rows[k]) + 1 > static_cast<uint32_t>(c.geometry.rows);
    });
    return used != 0 && stray == 0 && InRange(token, most_tokens);
  }
};

/// Sends the `x_weights` that belong to an entry.
template <class Context>
EXPERTD_HD void ReturnRowWeights(Context& c, const Entry<Context>& entry) {
  const int topk = c.shape().topk;
  const float* from = c.command.template buffer<float>(kXWeights);
  c.team.ForIds(topk, [&](int k) {
    if (!c.team.OwnsId(k) || (!c.by_token() && entry.rows[k] < 0)) return;
    const float weight = from[c.by_token() ? entry.number * topk + k : entry.rows[k]];
    c.team.Put(c.inbox_to(entry.owner)[c.inbox().row_weights + entry.token * topk + k],
               Packet::Make(c.state.step, BitCast<uint32_t>(weight)));
  });
}

/// A run of up to kRows of an entry's rows, in the order of its ids.
template <int kCount, int kRows>
struct ExpertRows {
  Run<kCount> runs[kRows];

  /// Loads the rows of the first of `ids`, from the unit `first` on.
  template <class Context>
  EXPERTD_HD void Load(Context& c, const Entry<Context>& entry, uint32_t ids, int first) {
    Unrolled<kRows>([&](int n) {
      runs[n] = {nullptr, ids == 0 ? 0 : c.inbox().value_units - first, {}};
      const std::byte* from = c.command.buffer(kX) + first * sizeof(Unit) +
                              int64_t{entry.rows.Of(LowestBit(ids) % 32)} * c.geometry.x_stride;
      runs[n].ForEach([&](int offset, Unit& unit) { unit = c.team.LoadOnce(from + offset * sizeof(Unit)); });
      ids &= ids - 1;
    });
  }

  /// Calls use(k, run) for each of `ids`, of which the first are loaded.
  template <class Context, class Use>
  EXPERTD_HD void ForEach(Context& c, const Entry<Context>& entry, uint32_t ids, int first, Use use) {
    EXPERTD_ROLLED
    while (true) {
      Unrolled<kRows>([&](int n) {
        if (ids != 0) use(LowestBit(ids), runs[n]);
        ids &= ids - 1;
      });
      if (ids == 0) return;
      Load(c, entry, ids, first);
    }
  }
};

/// Sends a run of what this rank's experts have made of an entry's token: their weighted sum in the
/// order of the ids, or each distinct row. The form and the weights are awaited while rows load.
template <int kCount, class Context>
EXPERTD_HD void ReturnRun(Context& c, const Returns& returns, int number, int first) {
  auto& team = c.team;
  const int topk = c.shape().topk;
  const auto stray = [&] { BlockOr(c.block.trouble, Trouble::kStray); };
  Entry<Context> entry{number};
  if (EXPERTD_RARELY(!entry.Load(c, returns.most_tokens))) return stray();
  const int owner = entry.owner;
  const Unit* const packets = c.inbox_from(owner) + c.inbox().routing + entry.token * topk;

  ForEachLane(team, [&](int lane) {
    ExpertRows<kCount, kCount == 1 ? 4 : LL_CSR> rows;
    rows.Load(c, entry, entry.used, first + lane);
    typename Context::template PerId<Unit> loaded{};
    team.ForIds(topk, [&](int k) {
      if (!c.by_token()) loaded[k] = team.Get(packets[k]);
    });
    const uint32_t form =
        returns.decides ? AwaitPacket(c, c.rank(), &c.control().forms[owner]).first() : returns.form();
    if (EXPERTD_RARELY(c.has_masked) && team.IdsWhere(1, [&](int) { return c.skips(owner); }) != 0) return;
    const bool marked = (form & Form::kMarked) != 0;
    const uint32_t key = marked ? kMarkKey : 0;
    const int stride = c.inbox().row_stride;
    Unit* to = c.rows_to(owner, marked) + int64_t{entry.token} * RowsOfToken(c, form) * stride + first + lane;

    if ((form & Form::kSummed) != 0 && !c.by_token()) {
      typename Context::template PerId<float> weights{};
      team.ForIds(topk, [&](int k) {
        if (entry.rows[k] < 0) return;
        weights[k] = BitCast<float>(AwaitPacket(c, owner, packets + k, loaded[k]).first());
      });
      typename Context::Eight parts[kCount];
      rows.ForEach(c, entry, entry.used, first + lane, [&](int k, Run<kCount>& run) {
        const float weight = weights.Of(k);
        if (!IsLeftOut(weight)) Unrolled<kCount>([&](int i) { parts[i].Add(weight, run.units[i]); });
      });
      Unrolled<kCount>([&](int i) {
        if (first + lane + i * kPieceUnits >= c.inbox().value_units) return;
        PutComputed(c, to + i * kPieceUnits, parts[i].Rounded(), key);
      });
      return;
    }
    const auto alike = team.IdsAlike(topk, entry.rows);
    const uint32_t distinct = team.IdsWhere(topk, [&](int k) { return (alike[k] & BitsBelow(k)) == 0; });
    if (EXPERTD_RARELY(PopCount(distinct & entry.used) > RowsOfToken(c, form))) return stray();
    rows.ForEach(c, entry, entry.used, first + lane, [&](int k, Run<kCount>& run) {
      if ((distinct >> k & 1) == 0 || form == 0) return;
      run.ForEach([&](int offset, Unit& unit) { PutTerm(c, to + offset, unit, key); });
      to += stride;
    });
  });
  if (EXPERTD_RARELY(c.command.buffers[kXWeights] != 0) && first == 0 && !c.skips(owner)) {
    ReturnRowWeights(c, entry);
  }
}

/// The blocks that move rows. The closing block has opened the step, or is about to.
template <class Context>
EXPERTD_HD void SendCombine(Context& c, const Returns& returns, int entries) {
  const bool has_parts = !c.by_token() && !RoundsOnce(c);
  ForEachRun<LL_CS>(c, c.movers(has_parts ? 2 : 1), Min(Max(entries, 0), c.geometry.entries),
                    c.inbox().value_units, 0, [&](auto pieces, int number, int first) {
                      ReturnRun<decltype(pieces)::value>(c, returns, number, first);
                    });
  uint32_t slowest = returns.form();
  if (!EXPERTD_RARELY((slowest & Form::kMarked) == 0) || !c.admitted()) return;
  if (returns.decides) slowest = AwaitPacket(c, c.rank(), &c.control().forms[0]).second();
  if (c.team.SyncAny((slowest & Form::kMarked) == 0)) RaiseFlagsTo(c, FlagAfterRows(c.state.step));
}

}  // namespace expertd::low_latency
