// Where things lie in a window: control words, slots, the places of pipeline messages, the inboxes
// of the low-latency protocol, then the heap.
#pragma once

#include "kernels/abi/board.h"
#include "kernels/abi/unit.h"

namespace expertd {

/// Steps alternate between two sets of slots. A rank raises its flag for step n + 1 only when it
/// has read all of step n, so that flag is the credit which frees the slots for step n + 2.
constexpr int kDepth = 2;

/// The total that a kernel's blocks add to a counter, whatever their number.
constexpr uint64_t kWhole = kMaxSms;

/// One block's part of kWhole.
EXPERTD_HD uint64_t ShareOfWhole(int block, int blocks) {
  return block == 0 ? kWhole - (blocks - 1) : 1;
}

/// The value of a flag once the publication of `step` is complete.
EXPERTD_HD constexpr uint64_t FlagAfter(uint64_t step) { return 2 * step + 2; }
/// The value with which a low-latency step says that the rows in its slot are complete.
EXPERTD_HD constexpr uint64_t FlagAfterRows(uint64_t step) { return 2 * step + 1; }

/// A fused combine sends a round in up to this many chunks of tokens.
constexpr int kMaxCombineChunks = 8;
EXPERTD_HD constexpr uint64_t ProgressAfter(uint64_t step, int tokens) {
  return step * (2 * kMaxTokens) + tokens + 1;
}

/// A masked source's flag has at least this value, and so reads as complete in every step.
constexpr uint64_t kMaskedFlag = uint64_t{1} << 63;

/// A lane has a persistent kernel for each protocol. The low-latency kernel needs an SM's memory as
/// L1 cache and the high-throughput kernel as shared memory, so one kernel could not do both well.
enum Protocol : int32_t { kHighThroughput, kLowLatency, kProtocols };

/// The way from a worker's stream to one persistent kernel. See doorbell.h.
struct Doorbell {
  static constexpr int kWords = sizeof(Command) / sizeof(uint32_t);
  static constexpr int kGenerationBits = 48;

  /// The low bits are the generation of the kernel that serves the next command. The high bits
  /// count the commands that have been rung, and wrap.
  alignas(128) uint64_t bell;
  /// The kernel of generation n waits for this to reach WakeOf(n).
  alignas(128) uint64_t wake;
  /// Nonzero from a doorbell kernel's knock until its command is taken.
  uint64_t knocked;
  /// Grows by a Headway with each command.
  alignas(128) uint64_t done;
  /// Each word is four bytes of the command under a tag that names the ring it belongs to.
  alignas(128) uint64_t command[kWords];
};

/// What the blocks of a persistent kernel have added to Doorbell::done for one command. The low 24
/// bits of that word count commands, as the bell counts rings, and the other parts lie above them.
struct Headway {
  /// Each block adds its ShareOfWhole() times kBegun when it begins a command, times 1 when it ends
  /// the command, and in a command that `starts`, times kSent once it has read the inputs.
  static constexpr uint64_t kBegun = uint64_t{1} << 24;
  static constexpr uint64_t kSent = kBegun << 9;
  /// At a command's end, a block adds kHalted if it has left the receive half undone, and kRefused
  /// if it has refused the command.
  static constexpr uint64_t kHalted = kSent << 9;
  static constexpr uint64_t kRefused = kHalted << 9;
  /// Added by one block once it is certain that no block will halt.
  static constexpr uint64_t kGoesOn = kRefused << 9;

  uint64_t added;

  EXPERTD_HD uint64_t ended_shares() const { return added % kBegun; }
  EXPERTD_HD bool ended() const { return ended_shares() >= kWhole; }
  EXPERTD_HD bool begun() const { return added % kSent / kBegun >= kWhole; }
  EXPERTD_HD bool sent() const { return added % kHalted / kSent >= kWhole; }
  EXPERTD_HD bool halted() const { return added % kRefused >= kHalted; }
  EXPERTD_HD bool refused() const { return added % kGoesOn >= kRefused; }
  EXPERTD_HD bool goes_on() const { return added >= kGoesOn; }
};

/// What the doorbell kernel of a command that `starts` leaves for that of its receive half.
struct Started {
  /// Ringing::fingerprint, or 0 if the lane has no such command.
  uint64_t fingerprint;
  /// Doorbell::done and the lane's sequence number, as they were before the command.
  uint64_t done;
  uint64_t sequence;
};

constexpr uint64_t kFirstSteps = uint64_t{1} << 40;

/// The values of LaneState::awaits.
struct Awaits {
  static constexpr uint64_t kAnything = 0;
  static constexpr uint64_t kReceiveHalf = 1;
  /// An operation has found the group broken.
  static constexpr uint64_t kReset = 2;
};

/// A lane's progress. Only its own rank touches it.
struct alignas(32) LaneState {
  /// The number of the next operation, which is what users see.
  uint64_t sequence;
  /// The number of the next step. An operation takes one step for each round. The count starts
  /// below kFirstSteps, so that it can share a word with other fields.
  uint64_t step;
  /// The count of zero-copy operations. A relayed group has none, and counts grid barriers here.
  uint64_t zero_copy_calls;
  /// What may come next: one of Awaits.
  uint64_t awaits;
};

/// A copy of what the hosts have put on the rank's board, as a slow wait last read it. Other waits
/// read this copy, since reads of the board cross PCIe and queue up behind one another.
struct Orders {
  /// The timeout plus the grace, or 0 until the board has been read.
  uint64_t timeout_ns;
  uint64_t verdict;
  uint64_t abort;
  uint64_t gone[kMaxRanks / 64];
};

struct LaneControl {
  LaneState state;
  /// 1 once this lane has masked a rank.
  int32_t has_masked;
  /// If the last count has failed: 1 + the sequence number that follows it. Otherwise 0.
  uint64_t after_failed_count;
  /// 1 + the sequence number that follows the last dispatch which has overflowed, or 0.
  uint64_t after_overflow;
  /// How often the board has been read: by waits for a peer, and by waits for the rank's own parts.
  alignas(128) uint64_t looks[2];
  /// Blocks that have finished the current command; see Finish().
  alignas(128) uint64_t finished;
  /// Returns to 0 once all blocks' stores of a low-latency command are visible. See Recover().
  alignas(128) uint64_t settled;
  /// Counts the blocks that have written their part of the current step. In a combine of several
  /// chunks, it counts warps for each chunk. See AnnounceIfLast().
  alignas(128) uint64_t published[kMaxCombineChunks];
  /// Counts the blocks that have staged their part of a low-latency step's messages.
  alignas(128) uint64_t staged;
  /// By source: ProgressAfter(step, n) once it has returned all rows for the round's first n
  /// tokens. n = 0 means that it has written its header.
  alignas(128) uint64_t progress[kMaxNodeRanks];
  /// By source: FlagAfter() the last step of this parity whose publication is complete.
  alignas(128) uint64_t flags[kDepth][kMaxRanks];
  /// By source: the last low-latency step of this parity that it has opened, as an Opening.
  uint64_t openings[kDepth][kMaxRanks];
  /// By source: 1 + the last low-latency step in which its header has disagreed.
  uint64_t differs[kMaxRanks];
  /// A rank whose routing the current low-latency step has found out of range.
  uint64_t unsound;
  /// A packet with a bit for each owner to which a low-latency send half sends unsummed rows.
  Unit late;
  /// By source: 1 + the last step for which it has published combine weights.
  uint64_t weight_flags[kMaxRanks];
  /// By reader: grows by kWhole when it is done with the zero-copy rows of this rank.
  uint64_t credits[kMaxRanks];
  /// After a round of this parity: rows that the dispatch has sent to each expert and each rank.
  uint32_t sent[kDepth][kMaxExperts + kMaxRanks];
  /// Counts the blocks of a command that `starts` which have stopped waiting for a late peer. The
  /// higher bits name the step.
  alignas(128) uint64_t impatient;
  /// Nonzero once a doorbell kernel has given up on the engine. The lane then needs a reset.
  alignas(128) uint64_t abandoned;
  Started started;
  Doorbell doorbells[kProtocols];
};

/// The words by which the ranks of a relayed group, and the ends of a pipeline, report their
/// progress to one another. Each only counts up, from 0.
enum class Signal : int32_t { kControlMessage, kNodeBatch, kPipeData, kPipeCredit };
constexpr int kSignalKinds = 4;
constexpr int kSignals = kLanes * kSignalKinds * kMaxRanks;

/// Dense for a group's size: a group of n ranks uses the indices below kLanes * kSignalKinds * n.
EXPERTD_HD constexpr int SignalIndex(int lane, Signal kind, int rank) {
  return (rank * kLanes + lane) * kSignalKinds + static_cast<int>(kind);
}

/// The relay protocol sends a node batch in up to this many chunks.
constexpr int kMaxChunks = 8;

/// The value of a signal at a stage of a step. Stages start at 1.
EXPERTD_HD constexpr uint64_t SignalAt(uint64_t step, int stage) {
  return step * 2 * kMaxChunks + stage;
}
/// The stage of Signal::kControlMessage at which the control message has arrived.
constexpr int kControlMessageStage = 1;
/// Its stage within a node at which the rank reads no more of a dispatch, or of a failed step.
constexpr int kSlotsFreeStage = 2;

/// A node batch's entries up to the end of each chunk.
struct ChunkEnds {
  int32_t ends[kMaxChunks];

  EXPERTD_HD int begin(int chunk) const { return chunk == 0 ? 0 : ends[chunk - 1]; }
  EXPERTD_HD int end(int chunk) const { return ends[chunk]; }
  /// How many of the chunks up to `last` to wait for. Empty chunks at the end have no signal.
  EXPERTD_HD int through(int last) const {
    int count = last + 1;
    EXPERTD_ROLLED
    while (count > 0 && end(count - 1) == begin(count - 1)) --count;
    return count;
  }
};

/// What a lane of a relayed group keeps. See kernels/relay/.
struct RelayLane {
  /// The last grid barrier that each block has reached, and the last that the leader has released.
  alignas(128) uint64_t arrived[kMaxSms];
  alignas(128) uint64_t released;
  /// By source: the last value of its node batch's signal, for the other ranks of the node.
  alignas(128) uint64_t landed[kMaxRanks];
  /// By reader: the chunks that its control message announces. The staged message itself may be
  /// overwritten as soon as the reader has all that it needs.
  ChunkEnds announced[kMaxRanks];
};

/// The nodes of a group. Each is a run of consecutive ranks.
struct NodeTable {
  int16_t first[kMaxRanks + 1];
  int16_t of[kMaxRanks];
};

constexpr int kNotedWaits = 512;

struct Control {
  /// The abort word: nonzero once any rank has given up a wait. See Revoke().
  alignas(128) uint64_t revocation;
  /// Names the group and its epoch: the same on all ranks, and not negative. Handles carry it.
  int32_t origin;
  alignas(128) Orders orders;
  /// Failures that this rank has put on its board.
  alignas(128) uint64_t failures;
  /// By peer: how long this rank's operations have waited for it.
  alignas(128) uint64_t waited_ns[kMaxRanks];
  /// The offset in this struct of the doorbell that was rung last.
  alignas(128) uint64_t last_rung;
  /// How long doorbell kernels have waited for their turn, by a hash of the call. See Knocker.
  alignas(128) uint64_t waits_for_turn[kNotedWaits];
  LaneControl lanes[kLanes];

  /// `signals` is what has arrived, by the sender's SignalIndex(). `signalled` is what this rank
  /// last sent, by the receiver's.
  alignas(128) uint64_t signals[kSignals];
  uint64_t signalled[kSignals];
  /// By rank: 1 once a kernel of this rank has stopped waiting for it, under the policy `mask`.
  int32_t masked[kMaxRanks];
  NodeTable nodes;
  RelayLane relay[kLanes];
  RingCursor ring_cursors[kRings];
};

constexpr uint64_t kRecordsOffset = AlignUp(sizeof(Control), 4096);
constexpr uint64_t kControlBytes = AlignUp(kRecordsOffset + sizeof(Records), 4096);
constexpr uint64_t kSlotAlignment = 256;
constexpr uint64_t kHeapAlignment = 256;
/// The allocation granularity of CUDA's virtual memory management.
constexpr uint64_t kWindowAlignment = uint64_t{2} << 20;

/// What a group does when it loses a rank.
enum class Policy : int32_t { kFail, kMask };

constexpr uint64_t kLeastPacketBytes = uint64_t{32} << 10;
constexpr uint64_t kMaxPacketBytes = uint64_t{1} << 20;
constexpr uint64_t kMaxMarkedBytes = uint64_t{2} << 20;

/// Precedes each message in a pipe.
constexpr uint64_t kPipeHeaderBytes = 256;

/// The same for every rank of a group. `slot_bytes` is a multiple of kSlotAlignment.
struct WindowLayout {
  int32_t ranks;
  uint64_t slot_bytes;
  uint64_t heap_bytes;
  int32_t nodes = 1;
  Policy policy = Policy::kFail;
  /// The largest message of a pipeline, a multiple of kSlotAlignment, and how many may be in flight
  /// from one rank to another.
  uint64_t pipe_bytes = 0;
  int32_t pipe_depth = 0;
  bool high_throughput_only = false;

  /// Whether the group spans nodes, so that its high-throughput protocol is that of kernels/relay/.
  EXPERTD_HD bool relayed() const { return nodes > 1; }
  EXPERTD_HD bool has_inboxes() const { return !high_throughput_only; }
  EXPERTD_HD bool masks() const { return policy == Policy::kMask; }
  /// How many of the protocols its commands can take.
  EXPERTD_HD int protocols() const { return has_inboxes() ? kProtocols : 1; }

  /// The slot that only `source` writes. A rank's slot in its own window is its outbox.
  EXPERTD_HD uint64_t slot_offset(int lane, uint64_t step, int source) const {
    const int set = lane * kDepth + static_cast<int>(step % kDepth);
    return kControlBytes + static_cast<uint64_t>(set * ranks + source) * slot_bytes;
  }
  /// Where this rank stages what it puts to `peer`, of another node, in a step. That is the peer's
  /// slot for the next step, which is idle: this rank has read the last step from it, and the peer
  /// writes the next only when these puts have arrived. So a window needs no send area.
  EXPERTD_HD uint64_t staging_offset(int lane, uint64_t step, int peer) const {
    static_assert(kDepth == 2);
    return slot_offset(lane, step + 1, peer);
  }
  /// The place that only `source` writes for its message number `message`.
  EXPERTD_HD uint64_t pipe_offset(int source, uint64_t message) const {
    return slot_offset(kLanes, 0, 0) +
           (source * pipe_depth + message % pipe_depth) * (kPipeHeaderBytes + pipe_bytes);
  }
  /// Where this rank stages its message number `message` for `peer`, of another node.
  EXPERTD_HD uint64_t pipe_staging_offset(int peer, uint64_t message) const {
    return pipe_offset(ranks + peer, message);
  }
  /// Puts read and write only between kControlBytes and this.
  EXPERTD_HD uint64_t network_end() const {
    return slot_offset(kLanes, 0, 0) +
           (relayed() ? 2 : 1) * ranks * pipe_depth * (kPipeHeaderBytes + pipe_bytes);
  }
  /// Each slot has an inbox beside it, of packets and then marked rows. Both grow with the slots up
  /// to a limit, which falls as a group grows beyond eight ranks. They are smaller in a group that
  /// spans nodes, where only a rank's neighbours use them and the network sets the pace.
  EXPERTD_HD uint64_t packet_bytes() const {
    const uint64_t most = kMaxPacketBytes >> BitWidth((ranks - 1) / 8);
    return AlignUp(kLeastPacketBytes + Min(slot_bytes >> (relayed() ? 9 : 4), most),
                   kSlotAlignment);
  }
  EXPERTD_HD uint64_t marked_bytes() const {
    const uint64_t most = kMaxMarkedBytes >> (BitWidth((ranks - 1) / 8) + (relayed() ? 2 : 0));
    return Min(slot_bytes - kSlotAlignment, most);
  }
  EXPERTD_HD uint64_t inbox_bytes() const {
    return has_inboxes() ? packet_bytes() + marked_bytes() : 0;
  }
  EXPERTD_HD uint64_t inbox_offset(int lane, uint64_t step, int source) const {
    const int set = lane * kDepth + static_cast<int>(step % kDepth);
    return network_end() + (set * ranks + source) * inbox_bytes();
  }
  EXPERTD_HD uint64_t heap_offset() const { return inbox_offset(kLanes, 0, 0); }
  EXPERTD_HD uint64_t bytes() const {
    return AlignUp(heap_offset() + heap_bytes, kWindowAlignment);
  }
};

/// A rank's view of its group, in the addresses of the process that runs its kernels.
struct View {
  /// Where the window of rank 0 would be. Those of this node are mapped, `window_bytes` apart.
  std::byte* windows;
  /// layout.bytes()
  uint64_t window_bytes;
  WindowLayout layout;
  int32_t rank;
  Board* board;
  /// How many ranks of other nodes come before this node's ranks, and how many after.
  int32_t ranks_before = 0;
  int32_t ranks_behind = 0;

  /// `mapped` is where the window of the node's first rank is.
  void SetWindows(std::byte* mapped) {
    const uint64_t origin = reinterpret_cast<uint64_t>(mapped) - ranks_before * window_bytes;
    windows = reinterpret_cast<std::byte*>(origin);  // NOLINT(performance-no-int-to-ptr)
  }

  EXPERTD_HD int ranks() const { return layout.ranks; }
  EXPERTD_HD int first_local() const { return ranks_before; }
  EXPERTD_HD int locals() const { return ranks() - ranks_before - ranks_behind; }
  EXPERTD_HD bool is_local(int other) const { return InRange(other - ranks_before, locals()); }
  EXPERTD_HD std::byte* window(int of) const { return InGlobalMemory(windows + of * window_bytes); }
  EXPERTD_HD std::byte* heap() const { return window(rank) + layout.heap_offset(); }
  EXPERTD_HD Control& control(int of) const { return *At<Control>(window(of), 0); }
  EXPERTD_HD Records& records() const { return *At<Records>(window(rank), kRecordsOffset); }
};

}  // namespace expertd
