// What the low-latency protocol adds in a group that spans nodes.
//
// A network promises nothing of the order in which a put's bytes land, so a rank of another node
// cannot be sent marked units. It gets one message in each step instead: its header, routing and
// rows, packed in its staging slot, as one put with a signal behind it. Nothing of a message is
// read before that signal. So an operation is one crossing, with no relay and no grid barrier:
// warps only count what they have staged, and one thread for each reader waits for that count.
//
// Within a message the protocol is that of one node, with the same packets, planner and sums. Only
// the rows' places differ. They follow one another without gaps, and a Packing counts them.
#pragma once

#include "kernels/low_latency/context.h"
#include "kernels/protocol/mail.h"

namespace expertd::low_latency {

/// For each rank of another node, a bit for each thing that may take a row in a message: a token
/// in a dispatch, and an id in a combine. The bits before it give a row's place. Every block has
/// its own copy, and so need not wait for a planner.
struct Packing {
  static constexpr int kUnitBits = 8 * sizeof(Unit);
  enum Way { kSent, kReceived };

  Unit* bits;
  int units;

  template <class Context>
  EXPERTD_HD static Packing Of(const Context& c, Way way) {
    const int units = c.inbox().packing_units;
    const int first = Shared::own_units(c.op(), c.shape().topk, c.inbox(), c.ranks());
    return {reinterpret_cast<Unit*>(c.block.words) + first + way * c.ranks() * units, units};
  }

  EXPERTD_HD void Set(int rank, uint32_t index) const {
    BlockOr(bits[rank * units + index / kUnitBits].words[index / 32 % 4],
            uint32_t{1} << index % 32);
  }
  EXPERTD_HD int Before(int rank, int index) const {
    int count = 0;
    EXPERTD_ROLLED
    for (const Unit* next = bits + rank * units; index > 0; index -= kUnitBits) {
      const Unit unit = *next++;
      Unrolled<4>([&](int i) { count += PopCount(unit.words[i] & BitsBelowAny(index - 32 * i)); });
    }
    return count;
  }
};

template <class Context>
EXPERTD_HD void ClearPackings(Context& c) {
  const Packing packing = Packing::Of(c, Packing::kSent);
  ForEach(c.team, Shared::packings(c.op()) * c.ranks() * packing.units,
          [&](int i) { packing.bits[i] = {}; });
}

template <class Context>
EXPERTD_HD const ControlMessage& ControlMessageFrom(const Context& c, int source) {
  const Unit* const message = c.inbox_from(source) - kHeaderBytes / sizeof(Unit);
  return *reinterpret_cast<const ControlMessage*>(message);
}

/// The value of a control message's signal in this step.
template <class Context>
EXPERTD_HD uint64_t MessageSignal(const Context& c) {
  return SignalAt(c.state.step, kControlMessageStage);
}

/// Whether the control message of `source` has come. A rank of this node sends one only if it fails
/// the step, or runs it by the relay protocol.
template <class Context>
EXPERTD_HD bool HasSignalled(const Context& c, int source) {
  return LoadSignal(c.team.port, c.view, c.command.lane, Signal::kControlMessage, source) >=
         MessageSignal(c);
}

/// Notes whether this rank has been masked. The closing block calls this behind a barrier, once all
/// messages have come: a source that has masked the rank may have changed what its put had yet to
/// read.
template <class Context>
EXPERTD_HD void LookForOwnMask(Context& c) {
  if (!EXPERTD_RARELY(c.masks()) || c.team.thread() != c.team.threads() - 1) return;
  c.block.aborted = LoadRelaxed(c.view.board->abort) != 0 ? 1 : 0;
}

/// LaneControl::staged counts the blocks that have staged their part, and in its high half those of
/// them that have given up, and so may have left rows out. The closing block clears it.
constexpr uint64_t kGaveUp = uint64_t{1} << 32;

/// Each warp calls this once it has staged its part of the messages. It waits for no other.
template <class Context>
EXPERTD_HD void CountStaged(Context& c) {
  auto& team = c.team;
  team.DrainRows();
  team.SyncWarp();
  if (team.lane_id() != 0) return;
  if (static_cast<int>(BlockAddInOrder(c.block.staged_warps, 1)) != team.warps() - 1) return;
  AddRelease<Scope::kGpu>(c.control().staged,
                          1 + (BlockLoad(c.block.fault_claimed) != 0 ? kGaveUp : 0));
}

/// Returns LaneControl::staged once all blocks have staged their part.
template <class Team>
EXPERTD_COLD uint64_t AwaitStagedSlowly(Team team) {
  auto c = ContextOf(team);
  uint64_t counts = 0;
  const Revocation given_up = Await(team, c.view, c.command.lane, -1, [&] {
    counts = LoadAcquire<Scope::kGpu>(c.control().staged);
    return static_cast<int>(counts % kGaveUp) == team.blocks();
  });
  if (given_up) c.Fail(given_up.fault());
  return counts;
}

/// Returns whether the messages are complete, and not only all that there will be of them.
template <class Context>
EXPERTD_HD bool AwaitStaged(Context& c) {
  const auto complete = static_cast<uint64_t>(c.team.blocks());
  const auto came = [&] { return LoadAcquire<Scope::kGpu>(c.control().staged) == complete; };
  return !EXPERTD_RARELY(!PollBriefly(c.team, came)) || AwaitStagedSlowly(c.team) == complete;
}

/// Puts the message for `reader`, of so many rows, once it is complete. One thread calls this.
template <class Context>
EXPERTD_HD void PostMessage(Context& c, int reader, int rows) {
  const Put put{c.command.lane, reader, c.slot_offset(c.rank()),
                c.view.layout.staging_offset(c.command.lane, c.state.step, reader),
                c.inbox().message_bytes(rows)};
  const bool skips = c.skips(reader);
  if (!skips) At<ControlMessage>(c.slot_to(reader), 0)->rows = rows;
  if (!AwaitStaged(c) || skips) return;
  const Revocation given_up =
      DeliverInline(c.team, c.team.port, c.view, put, Signal::kControlMessage, MessageSignal(c));
  if (EXPERTD_RARELY(given_up)) c.Fail(given_up.fault());
}

}  // namespace expertd::low_latency
