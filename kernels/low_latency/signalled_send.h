// The send half of a combine that runs beside the kernel which writes its rows, on a few SMs.
//
// Each row is sent unsummed once its signal has come, since a sum would have to wait for the last
// of a token's experts. Peers see an ordinary send half that has found them all late, so their sums
// are bit-identical.
//
// Signals come in any order. A block lists its share of the rows, and then alternates: its threads
// poll for all remaining rows, and its warps send the rows that have become ready.
#pragma once

#include "kernels/low_latency/run.h"
#include "kernels/protocol/signals.h"

namespace expertd::low_latency {

/// A block's list of rows, in its shared memory.
struct RowList {
  /// A block that has more rows than this lists the next ones when these have gone.
  static constexpr int kEnough = 2048;
  /// The list may overshoot kEnough, since a warp sees that it is full only by adding an entry.
  static constexpr int kMax = kEnough + (kLowLatencyWarps + 1) * kMaxTopk;

  struct Row {
    /// The row's signal, or -1 once the signal has come.
    int32_t signal;
    /// The row's index in `x`, and its place among the rows that the owner gets from this rank.
    int32_t row;
    int32_t place;
    int32_t owner;
  };

  uint32_t listed;
  uint32_t ready;
  Row rows[kMax];
  /// The `ready` ones of `rows`, in the order in which they were found.
  uint16_t order[kMax];
};

/// Lists the rows of a warp's entries from `number` on, and advances `number`. Returns true if the
/// warp has stopped only because the list is full.
template <class Context>
EXPERTD_HD bool ListEntries(Context& c, const Returns& returns, const RowSignals& signals,
                            RowList& list, int& number) {
  auto& team = c.team;
  auto entry = Entry<Context>::Load(c, number);
  EXPERTD_ROLLED
  for (int first = 0; first < RowList::kEnough;) {
    Return<Context> to{entry.FindOwner(c)};
    if (to.owner == c.ranks()) return false;
    number += team.blocks() * team.warps();
    const auto ahead = Entry<Context>::Load(c, number);
    if (EXPERTD_RARELY(!to.Plan(c, returns, entry))) {
      FailCorrupt(c, c.rank());
      return false;
    }
    first = team.OnOneLane([&] { return BlockAdd(list.listed, PopCount(to.used)); });
    team.ForIds(c.shape().topk, [&](int k) {
      if ((to.used >> k & 1) == 0 || !team.OwnsId(k)) return;
      const int nth = PopCount(to.used & BitsBelow(k));
      list.rows[first + nth] = {signals.Of(to.rows[k], c.geometry.capacity), to.rows[k],
                                to.token * c.geometry.unsummed_rows + nth, to.owner};
    });
    entry = ahead;
  }
  return true;
}

/// Polls once for this thread's rows. Returns the signal of one that is still not ready, or -1.
template <class Team>
EXPERTD_HD int PollRows(Team& team, const RowSignals& signals, int listed, RowList& list) {
  int awaited = -1;
  ForEach(team, listed, [&](int i) {
    int32_t& signal = list.rows[i].signal;
    if (signal < 0) return;
    if (!signals.HasCome(signal)) return void(awaited = signal);
    signal = -1;
    list.order[BlockAdd(list.ready, 1)] = static_cast<uint16_t>(i);
  });
  return awaited;
}

/// Sends the rows that RowList::order has from `begin` to `end`. A warp takes a run at a time.
template <class Context>
EXPERTD_HD void SendReadyRows(Context& c, uint32_t form, const RowList& list, int begin, int end) {
  constexpr int kRunUnits = RunPieces::kPush * kPieceUnits;
  const int runs = CeilDiv(c.inbox().value_units, kRunUnits);
  EXPERTD_ROLLED
  for (int run = begin * runs + c.team.warp(); run < end * runs; run += c.team.warps()) {
    const RowList::Row row = list.rows[list.order[run / runs]];
    if (c.skips(row.owner)) continue;
    ForEachLane(c.team, [&](int lane) {
      PushUnits(c, row.owner, form, row.row, row.place, run % runs * kRunUnits + lane);
    });
  }
}

/// Returns, alike for the whole block, whether all rows of the list have gone.
template <class Context>
EXPERTD_HD bool SendList(Context& c, uint32_t form, const RowSignals& signals, SignalWait& wait,
                         RowList& list) {
  auto& team = c.team;
  const auto listed = static_cast<int>(list.listed);
  EXPERTD_ROLLED
  for (int sent = 0; sent < listed;) {
    const bool found = wait.While(c, [&] {
      const int awaited = PollRows(team, signals, listed, list);
      return static_cast<int>(BlockLoad(list.ready)) == sent ? awaited : -1;
    });
    // The barrier also makes the rows that one thread has acquired visible to the other threads.
    if (EXPERTD_RARELY(team.SyncAny(!found))) return false;
    const auto ready = static_cast<int>(BlockLoad(list.ready));
    team.Sync();
    SendReadyRows(c, form, list, sent, ready);
    sent = ready;
  }
  return true;
}

template <class Context>
EXPERTD_HD void SendSignalledRows(Context& c, const Returns& returns, const RowSignals& signals,
                                  RowList& list) {
  auto& team = c.team;
  SignalWait wait(signals, team.Now());
  int number = team.warp() * team.blocks() + team.block();
  bool warp_has_more = true;
  EXPERTD_ROLLED
  for (bool more = true; more;) {
    if (team.thread() == 0) list.listed = list.ready = 0;
    team.Sync();
    if (warp_has_more) warp_has_more = ListEntries(c, returns, signals, list, number);
    more = team.SyncAny(warp_has_more);
    if (!SendList(c, returns.unsummed, signals, wait, list)) return;
    team.Sync();
  }
}

/// As Execute(), for the send half of a combine in the expert layout.
template <class Team>
EXPERTD_HD void ExecuteSignalled(Team& team, const Call& call, const RowSignals& signals,
                                 Shared& shared, RowList& list) {
  auto c = Context<Team>::For(team, call, shared);
  Begin(team, c, shared);
  Returns returns = Returns::For(c);
  returns.decides = false;
  if (team.block() == 0 && !RoundsOnce(c)) PostWeights(c);
  HandleHeader handle;
  OpenHandle(c, handle);
  if (c.closes()) {
    if (c.admitted()) {
      PostHeaders(c, handle);
      OpenReturns(c, handle, returns, false);
    }
    LoadForClosing(c);
  }
  if (c.admitted()) {
    // No signal may ever come for the rows of a bad handle. The closing block fails that step.
    if (c.dispatch >= 0) SendSignalledRows(c, returns, signals, list);
    if (returns.needs_flag()) RaiseRowsFlags(team);
  }
  End<Op::kCombine>(c);
}

}  // namespace expertd::low_latency
