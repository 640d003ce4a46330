#include "client/copies.h"

#include "kernels/abi/geometry.h"

namespace expertd::client {
namespace {

enum Way { kIn, kBack };

/// Rows of a buffer, as they lie in the caller's memory. A pitch of 0 means dense rows.
struct Span {
  Rows which;
  int64_t rows;
  int64_t row_bytes;
  uint64_t offset = 0;
  int64_t row_pitch = 0;
};

class CopyPlanner {
 public:
  CopyPlanner(const View& view, const Command& given, const Command& placed, BufferSet unseen,
              Staging& staging)
      : given_(given),
        placed_(placed),
        unseen_(unseen),
        g_(GeometryIfAny(view, given)),
        out_scales_bytes_(g_.out_scales_bytes(view, given)),
        ranks_(view.ranks()),
        experts_(g_.experts.count(view.rank)),
        before_(staging.before),
        after_(staging.after) {}

  void PlanDispatch() {
    if (given_.reuse_handle != 0) Add(kIn, kHandle, HandlePart(0, g_.handle.received));
    if (sends()) PlanDispatchSend();
    if (!receives()) return;
    PlanCounts();
    Add(kBack, kMissing, Words(ranks_));
    if (given_.op == Op::kDispatch) PlanDispatchReceive();
  }

  void PlanCombine() {
    const int64_t row_bytes = int64_t{2} * given_.shape.hidden;
    Add(kIn, kHandle, HandlePart(0, g_.handle.received));
    Add(kIn, kIds, OfTokens(topk() * id_bytes()));
    Add(kIn, kWeights, OfTokens(topk() * kWordBytes));
    if (sends()) {
      CountEntries(before_, given_.buffer(kHandle));
      before_.received = At<Received>(given_.buffer(kHandle), g_.handle.received);
      before_.topk = given_.shape.topk;
      Add(kIn, kHandle, HandleEntries());
      Add(kIn, kXWeights,
          by_token() ? Span{Rows::kEntries, g_.rows, topk() * kWordBytes} : Words(g_.rows));
      Add(kIn, kX, {by_token() ? Rows::kEntries : Rows::kReceived, g_.rows, row_bytes});
    }
    if (!receives()) return;
    Add(kIn, kBias0, OfTokens(row_bytes));
    Add(kIn, kBias1, OfTokens(row_bytes));
    Add(kBack, kOut, OfTokens(row_bytes));
    Add(kBack, kOutWeights, OfTokens(topk() * kWordBytes));
    Add(kBack, kMissing, Words(ranks_));
  }

  void PlanPipe() {
    Add(kIn, kX, Words(given_.bytes / kWordBytes));
    Add(kBack, kOut, Words(given_.bytes / kWordBytes));
  }

 private:
  bool sends() const { return given_.phase != Phase::kReceive; }
  bool receives() const { return given_.phase != Phase::kSend; }
  bool by_token() const { return given_.shape.layout == Layout::kToken; }
  bool by_expert() const { return given_.shape.layout == Layout::kExpert; }
  bool expanded() const { return given_.shape.layout == Layout::kExpanded; }
  bool fills_handle() const { return given_.op == Op::kDispatch && given_.reuse_handle == 0; }
  int64_t topk() const { return given_.shape.topk; }
  int64_t id_bytes() const { return given_.id_type == IdType::kInt64 ? 8 : 4; }

  Span OfTokens(int64_t row_bytes) const { return {Rows::kAll, given_.tokens, row_bytes}; }
  Span Delivered(int64_t row_bytes) const {
    if (given_.padding == Padding::kZeroAll) return {Rows::kAll, g_.capacity, row_bytes};
    return {by_expert() ? Rows::kOfExperts : Rows::kEntries, g_.capacity, row_bytes};
  }
  static Span Words(int64_t count) { return {Rows::kAll, count, kWordBytes}; }
  static Span HandlePart(uint64_t begin, uint64_t end) {
    return {Rows::kAll, static_cast<int64_t>(end - begin) / kWordBytes, kWordBytes, begin};
  }
  Span HandleEntries() const {
    const int64_t bytes = by_token() ? kWordBytes : topk() * int64_t{sizeof(Received)};
    return {Rows::kEntries, g_.entries, bytes, g_.handle.received};
  }

  /// Takes the number of entries from a handle.
  void CountEntries(StagePlan& plan, std::byte* handle) const {
    plan.entry_counts = At<int32_t>(handle, HandleLayout::kStarts) + ranks_;
    plan.terms = 1;
    plan.max_entries = g_.entries;
  }

  void PlanDispatchSend() {
    Span x = OfTokens(int64_t{given_.shape.hidden} * g_.x_value_bytes);
    x.row_pitch = g_.x_stride;
    Add(kIn, kIds, OfTokens(topk() * id_bytes()));
    Add(kIn, kWeights, OfTokens(topk() * kWordBytes));
    Add(kIn, kX, x);
    if (given_.shape.format == Format::kCastNvfp4) {
      Add(kIn, kXScales, Words(Min(given_.tokens, 1)));
    } else if (unseen_[kXScales]) {
      // Add() cannot do this: here a stride of 0 repeats a scale, but in a Span it means dense.
      const Strided from{given_.buffer(kXScales), g_.x_scale_row_stride * kWordBytes,
                         g_.x_scale_word_stride * kWordBytes};
      const Span span = OfTokens(int64_t{g_.scale_words} * kWordBytes);
      Append(before_, span, from, Dense(placed_.buffer(kXScales), span));
    }
    if (fills_handle()) Add(kBack, kHandle, HandlePart(g_.handle.sent, g_.handle.received));
  }

  /// Counts start at 0, so that a command which the engine never runs delivers no rows.
  void PlanCounts() {
    for (const Buffer counts : {kExpertCounts, kSourceCounts, kExpertEnds}) {
      const Span span = Words(counts == kExpertCounts ? experts_
                              : counts == kExpertEnds ? 2 * experts_
                              : by_expert()           ? experts_ * ranks_
                                                      : ranks_);
      if (unseen_[counts] || (counts == RowCounts(given_) && NeedsRowCounts(given_, unseen_))) {
        Zero(counts, span);
      }
      Add(kBack, counts, span);
    }
  }

  void PlanDispatchReceive() {
    if (fills_handle() && unseen_[kHandle]) {
      Zero(kHandle, HandlePart(0, g_.handle.sent));
      CountEntries(after_, placed_.buffer(kHandle));
      Add(kBack, kHandle, HandlePart(0, g_.handle.sent));
      // A plan has only one count, and the expanded layout uses it for rows. So that layout copies
      // all of the handle's entries.
      Add(kBack, kHandle,
          expanded() ? HandlePart(g_.handle.received, g_.handle.bytes) : HandleEntries());
    }
    Add(kBack, kOutIds, {Rows::kAll, g_.rows, topk() * id_bytes()});
    if (!NeedsRowCounts(given_, unseen_)) return;
    after_.max_entries = g_.capacity;
    if (by_token()) {
      after_.entry_counts = placed_.buffer<int32_t>(kSourceCounts);
      after_.terms = ranks_;
    } else if (expanded()) {
      after_.entry_counts = placed_.buffer<int32_t>(kExpertEnds) + Max(2 * experts_ - 1, 0);
      after_.terms = Min(experts_, 1);
    } else {
      after_.expert_counts = placed_.buffer<int32_t>(kExpertCounts);
      after_.experts = experts_;
    }
    Add(kBack, kOutWeights, Delivered((by_token() ? topk() : 1) * kWordBytes));
    Add(kBack, kOutTokens, Delivered(kWordBytes));
    Add(kBack, kOut, Delivered(g_.row_bytes));
    if (unseen_[kOutScales]) PlanOutScales();
  }

  void PlanOutScales() {
    const ScaleLayout layout = given_.scale_layout;
    if (layout == ScaleLayout::kTiled) {
      return Add(kBack, kOutScales, Words(static_cast<int64_t>(out_scales_bytes_) / kWordBytes));
    }
    const int words = layout == ScaleLayout::kUe8m0 ? CeilDiv(g_.scale_words, 4) : g_.scale_words;
    const Span span = Delivered(int64_t{words} * kWordBytes);
    if (layout == ScaleLayout::kByRow) return Add(kBack, kOutScales, span);
    const int32_t column_bytes = g_.capacity * kWordBytes;
    Append(after_, span, {placed_.buffer(kOutScales), kWordBytes, column_bytes},
           {given_.buffer(kOutScales), kWordBytes, column_bytes});
  }

  static Strided Dense(std::byte* buffer, const Span& span) {
    return {buffer + span.offset, static_cast<int32_t>(span.row_bytes), kWordBytes};
  }

  /// Plans the copy of a part of a buffer, if the engine cannot see it.
  void Add(Way way, Buffer buffer, const Span& span) {
    if (!unseen_[buffer]) return;
    Strided theirs = Dense(given_.buffer(buffer), span);
    if (span.row_pitch != 0) theirs.row_pitch = static_cast<int32_t>(span.row_pitch);
    const Strided ours = Dense(placed_.buffer(buffer), span);
    way == kIn ? Append(before_, span, theirs, ours) : Append(after_, span, ours, theirs);
  }

  void Zero(Buffer buffer, const Span& span) {
    Append(before_, span, {nullptr, kWordBytes, kWordBytes}, Dense(placed_.buffer(buffer), span));
  }

  void Append(StagePlan& plan, const Span& span, Strided from, Strided to) const {
    if (span.rows == 0) return;
    // A handle numbers its rows in 32 bits.
    const auto rows = static_cast<int32_t>(Min<int64_t>(span.rows, INT32_MAX));
    Move& move = plan.moves[plan.move_count++];
    move = {from, to, span.which, rows, static_cast<int32_t>(span.row_bytes)};
    const auto dense = [&](const Strided& side) {
      return side.row_pitch == move.row_bytes && side.word_pitch == kWordBytes;
    };
    const bool one_run = span.which == Rows::kAll || span.which == Rows::kEntries;
    if (!one_run || !dense(from) || !dense(to)) {
      move.cuts = static_cast<int16_t>(BitWidth((move.row_bytes - 1) / kPieceBytes));
      const int even = CeilDiv(move.row_bytes, 1 << move.cuts);
      move.piece_bytes = static_cast<int16_t>(AlignUp(even, kRowAlignment));
    }
    const auto pieces = [&](int64_t count) {
      if (move.piece_bytes != 0) return count << move.cuts;
      return CeilDiv<int64_t>(count * move.row_bytes, kPieceBytes);
    };
    const int64_t most = span.which == Rows::kOfExperts ? g_.rows : span.rows;
    plan.likely_pieces += pieces(span.which == Rows::kAll ? most : Min(most, LikelyRows()));
  }

  /// Estimates the rows received, to size the grid. Peers probably send as many tokens as this
  /// rank, but a rank with few tokens must still cope with peers that send full batches.
  int64_t LikelyRows() const {
    constexpr int kMaxImbalance = 64;
    if (!by_expert()) return g_.capacity;
    const int most = given_.shape.max_tokens;
    return topk() * (given_.tokens == 0 ? most : Max(given_.tokens, most / kMaxImbalance));
  }

  const Command& given_;
  const Command& placed_;
  const BufferSet unseen_;
  const Geometry g_;
  const uint64_t out_scales_bytes_;
  const int ranks_;
  const int experts_;
  StagePlan& before_;
  StagePlan& after_;
};

}  // namespace

Buffer RowCounts(const Command& command) {
  if (command.shape.layout == Layout::kExpanded) return kExpertEnds;
  return command.shape.layout == Layout::kToken ? kSourceCounts : kExpertCounts;
}

bool NeedsRowCounts(const Command& command, BufferSet unseen) {
  return command.op == Op::kDispatch &&
         (unseen[kOut] || unseen[kOutScales] || unseen[kOutWeights] || unseen[kOutTokens]);
}

Staging PlanCopies(const View& view, const Command& given, const Command& placed,
                   BufferSet unseen) {
  Staging staging{};
  CopyPlanner planner(view, given, placed, unseen, staging);
  if (IsPipe(given.op)) {
    planner.PlanPipe();
  } else {
    given.op == Op::kCombine ? planner.PlanCombine() : planner.PlanDispatch();
  }
  return staging;
}

}  // namespace expertd::client
