// The one way to wait, and what happens when a wait is given up.
#pragma once

#include "kernels/protocol/atomics.h"
#include "kernels/protocol/window.h"

namespace expertd {

/// A wait looks at the board only this often, since a GPU's read of it crosses the PCIe bus.
constexpr uint64_t kBoardIntervalNs = 200'000;

/// A fault that breaks the group, in one word.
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

/// Tells the node's ranks that this one waits no more, and may reuse memory without their credits.
/// Each keeps the first revocation that reaches it, so one fault does not cascade into others.
/// Under the policy `mask` a rank fails alone, and counts itself as masked.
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

/// Why a slow wait for `peer` should end, if it should. A rank that waits for its own engine gives
/// -1, and leaves the engine time to report what it is waiting for.
EXPERTD_COLD Revocation ReasonToGiveUp(const View& view, int lane, int peer, uint64_t waited_ns) {
  constexpr uint64_t kEngineGraceNs = 2'000'000'000;
  Board& board = *view.board;
  const auto abort = static_cast<Abort>(LoadRelaxed(board.abort));
  const uint64_t timeout_ns = LoadRelaxed(board.timeout_ns) + LoadRelaxed(board.grace_ns);
  const int rank = view.rank;
  if (abort == Abort::kEngineLost) return Revocation::For(Cause::kEngineLost, rank, rank);
  if (peer < 0) {
    const Revocation earlier = LoadRevocation(view);
    if (earlier.fault().cause == Cause::kEngineSilent && earlier.fault().rank == rank)
      return earlier;
    if (waited_ns / 2 < (abort == Abort::kNone ? timeout_ns : 0) + kEngineGraceNs / 2) return {};
    return Revocation::For(Cause::kEngineSilent, rank, rank, waited_ns);
  }
  if (const Revocation earlier = LoadRevocation(view)) return earlier;
  if (const Revocation verdict{LoadAcquire(board.verdict)}) return verdict;
  if (abort == Abort::kMasked) return Revocation::For(Cause::kMasked, rank, rank);
  if (abort != Abort::kNone) return Revocation::For(Cause::kCancelled, rank, rank);
  if ((LoadAcquire(board.gone[peer / 64]) >> peer % 64 & 1) != 0) {
    return Revocation::For(Cause::kPeerLeft, peer, rank);
  }
  if (waited_ns >= timeout_ns) return Revocation::For(Cause::kTimeout, peer, rank, waited_ns);
  StoreRelaxed(board.lanes[lane].waited_ns, waited_ns);
  StoreRelaxed(board.lanes[lane].waiting_for, peer + 1);
  return {};
}

/// Polls until done(), which it returns as an empty revocation, or until the wait is given up.
/// Under the policy `mask`, a peer that is gone ends it with Cause::kPeerLeft and breaks nothing.
template <class Team, class Done>
EXPERTD_HD Revocation Await(Team& team, const View& view, int lane, int peer, Done done) {
  const uint64_t start = team.Now();
  uint64_t waited = 0;
  uint64_t looked = 0;
  Revocation reason;
  while (!done()) {
    // The reason comes before the last poll: a peer may post and then leave.
    if (reason) {
      StoreRelaxed(view.board->lanes[lane].waiting_for, 0);
      return GiveUp(view, reason);
    }
    waited = team.Now() - start;
    if (EXPERTD_RARELY(waited - looked >= kBoardIntervalNs)) {
      looked = waited;
      reason = ReasonToGiveUp(view, lane, peer, waited);
    }
    team.Pause(waited);
  }
  if (waited != 0 && peer >= 0 && team.block() == 0) {
    AddRelaxed<Scope::kGpu>(view.control(view.rank).waited_ns[peer], waited);
  }
  if (EXPERTD_RARELY(looked != 0 && peer >= 0))
    StoreRelaxed(view.board->lanes[lane].waiting_for, 0);
  return {};
}

EXPERTD_COLD void PostFailure(const View& view, const Failure& failure) {
  uint64_t& count = view.control(view.rank).failures;
  uint64_t number = 0;
  do {  // It repeats only when another lane has posted meanwhile.
    const uint64_t taken = LoadAcquire(view.board->failures_taken);
    number = LoadRelaxed<Scope::kGpu>(count);
    // A full board keeps its oldest failures, which are the ones that explain the rest.
    if (number - taken >= Board::kFailures) return;
  } while (!Replace<Scope::kGpu>(count, number, number + 1));
  Board::Entry& entry = view.board->failures[number % Board::kFailures];
  entry.failure = failure;
  StoreRelease(entry.number, number + 1);
}

}  // namespace expertd
