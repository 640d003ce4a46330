// The one way to wait, and what happens when a wait is given up.
#pragma once

#include "kernels/abi/atomics.h"
#include "kernels/abi/window.h"

namespace expertd {

/// How often a slow wait checks whether it should give up.
constexpr uint64_t kBoardIntervalNs = 200'000;

/// A fault that breaks the group, packed as the value of an abort word.
struct Revocation {
  uint64_t word = 0;

  EXPERTD_HD static Revocation For(Cause cause, int blamed, int finder, uint64_t waited_ns = 0) {
    return {static_cast<uint64_t>(cause) | static_cast<uint64_t>(blamed) << 8 |
            static_cast<uint64_t>(finder) << 20 | waited_ns / 1'000'000 << 32};
  }
  EXPERTD_HD explicit operator bool() const { return word != 0; }
  EXPERTD_HD Fault fault() const {
    return {static_cast<Cause>(word & 0xff), static_cast<int32_t>(word >> 8 & 0xfff),
            static_cast<int64_t>(word >> 20 & 0xfff), static_cast<int64_t>(word >> 32)};
  }
};

EXPERTD_HD Revocation LoadRevocation(const View& view) {
  return {LoadAcquire(view.control(view.rank).revocation)};
}

/// Sets the abort word of the node's ranks: this rank waits no more, and may reuse memory without
/// their credits. Each word keeps its first value, so one fault does not cascade into others. Under
/// the policy `mask` a rank sets only its own word, and counts itself as masked.
EXPERTD_COLD Revocation Revoke(const View& view, Revocation revocation) {
  EXPERTD_ROLLED
  for (int rank = view.first_local(); view.is_local(rank); ++rank) {
    if (view.layout.masks() && rank != view.rank) continue;
    Replace(view.control(rank).revocation, 0, revocation.word);
  }
  if (view.layout.masks()) StoreAlike(view.control(view.rank).masked[view.rank], 1);
  return LoadRevocation(view);
}

EXPERTD_COLD Revocation GiveUp(const View& view, Revocation reason) {
  if (view.layout.masks() && reason.fault().cause == Cause::kPeerLeft) return reason;
  return Revoke(view, reason);
}

/// Copies what the hosts have put on the board to Control::orders. The loads do not wait for one
/// another, so this costs one crossing of the PCIe bus.
EXPERTD_HD void ReadOrders(const View& view) {
  const Board& board = *view.board;
  Orders& orders = view.control(view.rank).orders;
  const uint64_t timeout_ns = LoadRelaxed(board.timeout_ns);
  const uint64_t grace_ns = LoadRelaxed(board.grace_ns);
  const uint64_t abort = LoadRelaxed(board.abort);
  const uint64_t verdict = LoadRelaxed(board.verdict);
  EXPERTD_ROLLED
  for (int word = 0; 64 * word < view.ranks(); ++word) {
    if (LoadRelaxed(board.gone[word]) == LoadRelaxed<Scope::kGpu>(orders.gone[word])) continue;
    StoreRelease<Scope::kGpu>(orders.gone[word], LoadAcquire(board.gone[word]));
  }
  if (verdict != 0) StoreRelease<Scope::kGpu>(orders.verdict, LoadAcquire(board.verdict));
  StoreRelaxed<Scope::kGpu>(orders.abort, abort);
  StoreRelaxed<Scope::kGpu>(orders.timeout_ns, timeout_ns + grace_ns);
}

/// Whether the orders say that `peer` will post nothing more. If so, its earlier posts are visible.
EXPERTD_HD bool IsGone(const View& view, int peer) {
  const uint64_t& word = view.control(view.rank).orders.gone[peer / 64];
  return (LoadRelaxed<Scope::kGpu>(word) >> peer % 64 & 1) != 0 &&
         LoadAcquire<Scope::kGpu>(word) != 0;
}

/// Why a slow wait for `peer` should end, if it should. `peer` is -1 in a wait for the rank's own
/// engine or blocks. Such a wait lasts longer, so that a wait for a peer is reported first.
EXPERTD_HD Revocation ReasonToGiveUp(const View& view, int peer, uint64_t waited_ns) {
  constexpr uint64_t kEngineGraceNs = 2'000'000'000;
  const Control& own = view.control(view.rank);
  const auto abort = static_cast<Abort>(LoadRelaxed<Scope::kGpu>(own.orders.abort));
  const uint64_t timeout_ns = LoadRelaxed<Scope::kGpu>(own.orders.timeout_ns);
  const uint64_t verdict = LoadRelaxed<Scope::kGpu>(own.orders.verdict);
  const Revocation earlier{LoadRelaxed(own.revocation)};
  const bool gone = peer >= 0 && IsGone(view, peer);
  const int rank = view.rank;
  if (abort == Abort::kEngineLost) return Revocation::For(Cause::kEngineLost, rank, rank);
  if (peer < 0) {
    if (earlier.fault().cause == Cause::kEngineSilent && earlier.fault().rank == rank)
      return LoadRevocation(view);
    if (waited_ns / 2 < (abort == Abort::kNone ? timeout_ns : 0) + kEngineGraceNs / 2) return {};
    if (timeout_ns == 0) return {};
    return Revocation::For(Cause::kEngineSilent, rank, rank, waited_ns);
  }
  if (earlier) return LoadRevocation(view);
  if (verdict != 0) return {LoadAcquire<Scope::kGpu>(own.orders.verdict)};
  if (abort == Abort::kMasked) return Revocation::For(Cause::kMasked, rank, rank);
  if (abort != Abort::kNone) return Revocation::For(Cause::kCancelled, rank, rank);
  if (gone) return Revocation::For(Cause::kPeerLeft, peer, rank);
  if (timeout_ns == 0 || waited_ns < timeout_ns) return {};
  return Revocation::For(Cause::kTimeout, peer, rank, waited_ns);
}

/// A waiting thread's role among the waits of its rank.
enum class Waiter : int32_t {
  /// As kLeads, and its time is added to Control::waited_ns. Each peer has one such thread.
  kCounts,
  kLeads,
  /// The thread's peer may itself be held up by a rank that a leader waits for. So a follower
  /// checks less often and gives up later, and the leader's wait is the one reported.
  kFollows,
};

/// What a slow wait keeps from one interval to the next.
struct SlowWait {
  Revocation reason;
  /// 1 + the low bits of LaneControl::looks as they last were, or 0 in the first interval.
  uint32_t looks = 0;
  /// Whether this wait has told the board whom it waits for.
  bool announced = false;
};

/// Ends an interval of a slow wait. However many threads of a lane wait, only one reads the board:
/// the first to find that no other thread has read it for a whole interval.
EXPERTD_COLD SlowWait EndInterval(const View& view, int lane, int peer, uint64_t waited_ns,
                                  Waiter waiter, SlowWait wait) {
  const bool follows = waiter == Waiter::kFollows;
  const bool announces = peer >= 0 && !(follows && peer == view.rank);
  uint64_t& looks = view.control(view.rank).lanes[lane].looks[announces ? 0 : 1];
  const auto low_bits = [](uint64_t count) { return static_cast<uint32_t>(count % (1 << 30)) + 1; };
  const uint64_t count = LoadRelaxed<Scope::kGpu>(looks);
  const bool reads =
      low_bits(count) == wait.looks && ExchangeRelaxed<Scope::kGpu>(looks, count + 1) == count;
  wait.looks = low_bits(reads ? count + 1 : count);
  if (reads) ReadOrders(view);
  wait.reason = ReasonToGiveUp(view, peer, waited_ns - (follows ? waited_ns / 8 : 0));
  if (reads && announces && !wait.reason) {
    StoreRelaxed(view.board->lanes[lane].waited_ns, waited_ns);
    StoreRelaxed(view.board->lanes[lane].waiting_for, peer + 1);
    wait.announced = true;
  }
  return wait;
}

/// Polls until done() and returns an empty Revocation, or gives up and returns the reason. Under
/// the policy `mask`, a peer that is gone ends the wait with Cause::kPeerLeft and breaks nothing.
template <class Team, class Done>
EXPERTD_HD Revocation Await(Team& team, const View& view, int lane, int peer, Done done,
                            Waiter waiter) {
  const uint64_t interval = kBoardIntervalNs * (waiter == Waiter::kFollows ? 4 : 1);
  const uint64_t start = team.Now();
  uint64_t waited = 0;
  uint64_t asked = 0;
  SlowWait slow;
  bool came = false;
  // Poll once more after finding a reason to give up, since a peer may post and then leave.
  while (!(came = done()) && !slow.reason) {
    waited = team.Now() - start;
    if (EXPERTD_RARELY(waited - asked >= interval)) {
      asked = waited;
      slow = EndInterval(view, lane, peer, waited, waiter, slow);
    }
    team.Pause(waited);
  }
  if (EXPERTD_RARELY(slow.announced)) StoreRelaxed(view.board->lanes[lane].waiting_for, 0);
  if (EXPERTD_RARELY(!came)) return GiveUp(view, slow.reason);
  if (waiter == Waiter::kCounts && waited != 0 && peer >= 0) {
    Accumulate(view.control(view.rank).waited_ns[peer], waited);
  }
  return {};
}

/// Await() where every block waits for the same peers, with one thread for each. Block 0 counts.
template <class Team, class Done>
EXPERTD_HD Revocation Await(Team& team, const View& view, int lane, int peer, Done done) {
  return Await(team, view, lane, peer, done, team.block() == 0 ? Waiter::kCounts : Waiter::kLeads);
}

EXPERTD_COLD void PostFailure(const View& view, const Failure& failure) {
  uint64_t& count = view.control(view.rank).failures;
  uint64_t number = 0;
  do {  // The loop repeats only if the group's other lane has posted meanwhile.
    const uint64_t taken = LoadAcquire(view.board->failures_taken);
    number = LoadRelaxed<Scope::kGpu>(count);
    // A full board keeps its oldest failures, which explain the later ones. The last free entry is
    // reserved for a lane that has no failure on the board.
    if (number - taken >= Board::kFailures) return;
    EXPERTD_ROLLED
    for (uint64_t n = taken; number - taken == Board::kFailures - 1 && n < number; ++n) {
      const Board::Entry& earlier = view.board->failures[n % Board::kFailures];
      if (LoadAcquire(earlier.number) == n + 1 && earlier.failure.lane == failure.lane) return;
    }
  } while (!Replace<Scope::kGpu>(count, number, number + 1));
  Board::Entry& entry = view.board->failures[number % Board::kFailures];
  entry.failure = failure;
  StoreRelease(entry.number, number + 1);
}

}  // namespace expertd
