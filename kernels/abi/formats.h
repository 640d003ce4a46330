// The records that lie in slots and in handles.
#pragma once

#include "kernels/abi/window.h"

namespace expertd {

/// Where the rows of a publication are.
enum class Where : int32_t {
  /// In the source's slot in the reader's window.
  kPushed,
  /// In the source's window: its outbox.
  kOutbox,
  /// In the source's heap. The source waits for the reader's credit.
  kZeroCopy,
  /// In the command's own input. Only a rank's publication to itself has this value.
  kOwn,
  /// Sent by the low-latency protocol. If the step fails, the reader empties the source's inbox.
  kInbox,
};

/// The fields from Field::kOp to Field::kTag, which all ranks of an operation must give alike.
struct Agreement {
  static constexpr int kFields = static_cast<int>(Field::kTag) + 1;
  int32_t values[kFields];
};

/// What a reader needs to find the rows of one publication.
struct Extent {
  Where where;
  /// Combine: whether there is one row for each token, and not one for each of its experts.
  int32_t summed;
  /// The tokens of this round: the source's in dispatch, the reader's in combine.
  int32_t first_token;
  int32_t tokens;
  /// An entry is one token's visit to one rank. These count the entries between this pair of
  /// ranks: those before this round and those in it.
  int32_t first_entry;
  int32_t entries;
  /// Dispatch: the source's whole batch.
  int32_t batch_tokens;
  int32_t batch_entries;
  /// Dispatch: the rounds that the source needs. Combine: 0 if it needs no slots, and so no rounds.
  int32_t rounds;
  int32_t row_stride;
  /// In words.
  int32_t scale_row_stride;
  int32_t scale_word_stride;
  /// Offsets in the window that `where` names.
  uint64_t rows;
  uint64_t scales;
};

/// The start of every slot.
struct alignas(16) Header {
  uint64_t step;
  Agreement agreement;
  Extent extent;
  /// Set if the source could not do its part. Of `extent`, only `where` is then valid.
  Fault fault;
};

/// The start of every slot in a group that spans nodes. Both protocols send it, so that ranks which
/// choose differently hear why.
struct alignas(16) ControlMessage {
  /// In a combine through relays, `extent.summed` is 0 if the rows have come with this message.
  Header header;
  /// From the low-latency protocol: the bits of the source's opening, and the rows that follow.
  /// Otherwise `opening` is 0.
  uint32_t opening;
  int32_t rows;
  /// Which rank of the reader's node has the node batch, and its chunks.
  int32_t relay;
  ChunkEnds chunks;
};

constexpr uint64_t kHeaderBytes = 256;
static_assert(sizeof(ControlMessage) <= kHeaderBytes);

/// In a dispatch slot, each entry is topk of these: one for each of the token's ids.
struct alignas(16) Choice {
  int32_t token;
  /// Local to the reader, or -1.
  int32_t expert;
  /// Expert and expanded layouts: how many earlier tokens of the source chose that expert.
  int32_t position;
  float weight;
};

/// In a relayed group, an entry is one token's way to one node: this, then a Visit for each id.
struct alignas(16) PackedTag {
  int32_t token;
  /// Combine: whether the owner gave weights.
  int32_t weighted;
};

struct alignas(16) Visit {
  /// Global, or -1 if the id names none of the node's.
  int32_t expert;
  /// Among the source's entries at the expert's rank.
  int32_t entry;
  /// As in Choice.
  int32_t position;
  float weight;
};

constexpr int32_t kHandleMagic = 0x32485845;

/// The start of a handle. Behind it lie int32 [ranks + 1], the first received entry of each source;
/// Sent [tokens][topk]; and the received entries: int32 tokens in the token layout, Received [topk]
/// in the others. python/expertd/_routing.py reads these too.
struct alignas(16) HandleHeader {
  int32_t magic;
  int16_t ranks;
  int16_t rank;
  Layout layout;
  int32_t experts;
  int32_t topk;
  int32_t max_tokens;
  int32_t tokens;
  /// The largest batch of any rank.
  int32_t largest_batch;
  /// Names the dispatch that filled the handle, the same on all ranks; 0 if that failed.
  int32_t dispatch;
  /// Control::origin at the dispatch. It tells apart equal names from other groups or epochs.
  int32_t origin;
  /// Expanded layout: where the rows in use end, and the dispatch's alignment.
  int32_t rows;
  int16_t alignment;
  /// 1 if the dispatch went without a rank, whose batch others may have counted in `largest_batch`.
  int16_t partial;
};
static_assert(sizeof(HandleHeader) == 48);

struct alignas(8) Sent {
  /// Global, or -1.
  int32_t expert;
  /// Among this rank's entries at the expert's rank.
  int32_t entry;
};

struct alignas(8) Received {
  int32_t token;
  /// In the whole layout, or -1.
  int32_t row;
};

/// Where the parts of a handle lie.
struct HandleLayout {
  uint64_t sent;
  uint64_t received;
  uint64_t bytes;

  static constexpr uint64_t kStarts = sizeof(HandleHeader);

  /// How many entries a rank can receive. Each takes at least one row.
  EXPERTD_HD static int Entries(const Shape& shape, int ranks, int capacity) {
    if (shape.layout == Layout::kExpert) return ranks * shape.max_tokens;
    if (shape.layout == Layout::kToken || shape.max_tokens == 0) return capacity;
    return Min(capacity, ranks * shape.max_tokens);
  }

  EXPERTD_HD static HandleLayout For(const Shape& shape, int ranks, int tokens, int capacity) {
    const uint64_t topk = shape.topk;
    HandleLayout layout{};
    layout.sent = AlignUp(kStarts + (ranks + 1) * sizeof(int32_t), 16);
    layout.received = layout.sent + tokens * topk * sizeof(Sent);
    const uint64_t each =
        shape.layout == Layout::kToken ? sizeof(int32_t) : topk * sizeof(Received);
    layout.bytes = AlignUp(layout.received + Entries(shape, ranks, capacity) * each, 16);
    return layout;
  }
};

}  // namespace expertd
