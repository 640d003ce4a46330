// Runs a StagePlan on a team. No block waits for another, so a grid of any size makes progress on
// whichever SMs are free.
//
// team.CopyPiece(to, from, bytes) copies words across a warp, each side at its `word_pitch`.
#pragma once

#include "kernels/staging/plan.h"

namespace expertd {

/// A block's shared memory.
struct StageScratch {
  static constexpr int kTileExperts = 256;
  /// The two sides of a scan over a tile of experts.
  int32_t sums[2][kTileExperts];
};

template <class Team>
class Stager {
 public:
  EXPERTD_HD Stager(Team& team, const StagePlan& plan, StageScratch& scratch)
      : team_(team),
        plan_(plan),
        scratch_(scratch),
        warps_(team.blocks() * team.warps()),
        next_(team.warp() * team.blocks() + team.block()) {}

  EXPERTD_HD void Run() {
    entries_ = CountEntries();
    do {
      if (plan_.experts != 0) ScanTile();
      EXPERTD_ROLLED
      for (int i = 0; i < plan_.move_count; ++i) {
        const Move& move = plan_.moves[i];
        if (first_expert_ == 0 || move.which == Rows::kOfExperts) RunMove(move);
      }
      first_expert_ += StageScratch::kTileExperts;
    } while (first_expert_ < plan_.experts);
  }

 private:
  EXPERTD_HD int CountEntries() const {
    int64_t sum = 0;
    for (int i = 0; i < plan_.terms; ++i) sum += Max(plan_.entry_counts[i], 0);
    return static_cast<int>(Min<int64_t>(sum, plan_.max_entries));
  }

  /// Sets ends_[e] to the rows of the tile's experts up to and including e.
  EXPERTD_HD void ScanTile() {
    tile_experts_ = Min(plan_.experts - first_expert_, int{StageScratch::kTileExperts});
    if (first_expert_ != 0) team_.Sync();
    EXPERTD_ROLLED
    for (int e = team_.thread(); e < tile_experts_; e += team_.threads()) {
      scratch_.sums[0][e] = Min(Max(plan_.expert_counts[first_expert_ + e], 0), plan_.max_entries);
    }
    team_.Sync();
    int side = 0;
    EXPERTD_ROLLED
    for (int reach = 1; reach < tile_experts_; reach *= 2, side ^= 1) {
      const int32_t* from = scratch_.sums[side];
      EXPERTD_ROLLED
      for (int e = team_.thread(); e < tile_experts_; e += team_.threads()) {
        // No sound dispatch has so many rows, and the limit keeps unsound sums from wrapping.
        constexpr int kMaxRows = (1 << 30) - 1;
        scratch_.sums[side ^ 1][e] = Min(from[e] + (e < reach ? 0 : from[e - reach]), kMaxRows);
      }
      team_.Sync();
    }
    ends_ = scratch_.sums[side];
  }

  /// The expert of the tile that has the tile's used row `index`.
  EXPERTD_HD int ExpertOf(int index) const {
    int expert = 0;
    EXPERTD_ROLLED
    for (int step = 1 << BitWidth(tile_experts_ - 1) >> 1; step != 0; step >>= 1) {
      if (ends_[Min(expert + step, tile_experts_) - 1] <= index) expert += step;
    }
    return expert;
  }

  /// Pieces go to the grid's warps in turn, from one move to the next, so that the small moves of
  /// a plan run side by side.
  EXPERTD_HD void RunMove(const Move& move) {
    const int count = move.which == Rows::kAll         ? move.rows
                      : move.which == Rows::kOfExperts ? ends_[tile_experts_ - 1]
                                                       : entries_;
    const int64_t bytes = int64_t{count} * move.row_bytes;
    const bool joined = move.piece_bytes == 0;
    const int64_t pieces =
        joined ? CeilDiv<int64_t>(bytes, kPieceBytes) : int64_t{count} << move.cuts;
    int64_t piece = next_;
    EXPERTD_ROLLED
    for (; piece < pieces; piece += warps_) {
      if (joined) {
        const int64_t offset = piece * kPieceBytes;
        Copy(move, offset, 0, 0, static_cast<int>(Min<int64_t>(bytes - offset, kPieceBytes)));
      } else {
        CopyPartOfRows(move, static_cast<int>(piece >> move.cuts),
                       static_cast<int>(piece & BitsBelow(move.cuts)) * move.piece_bytes);
      }
    }
    next_ = static_cast<int>(piece - pieces);
  }

  /// Copies the piece at `offset` of the rows that the move's `index` stands for.
  EXPERTD_HD void CopyPartOfRows(const Move& move, int index, int offset) {
    const int bytes = Min<int>(move.row_bytes - offset, move.piece_bytes);
    if (bytes <= 0) return;
    int64_t start = 0;
    if (move.which == Rows::kOfExperts) {
      const int expert = ExpertOf(index);
      start = int64_t{first_expert_ + expert} * move.rows * move.row_bytes;
      if (expert != 0) index -= ends_[expert - 1];
    }
    const bool listed = move.which == Rows::kReceived;
    EXPERTD_ROLLED
    for (int k = 0; k < (listed ? plan_.topk : 1); ++k) {
      const int row = listed ? plan_.received[int64_t{index} * plan_.topk + k].row : index;
      if (InRange(row, move.rows)) Copy(move, start, row, offset / kWordBytes, bytes);
    }
  }

  EXPERTD_HD void Copy(const Move& move, int64_t start, int row, int word, int bytes) {
    const auto advance = [&](Strided side) {
      if (side.base == nullptr) return side;
      side.base += start + int64_t{row} * side.row_pitch + int64_t{word} * side.word_pitch;
      return side;
    };
    team_.CopyPiece(advance(move.to), advance(move.from), bytes);
  }

  Team& team_;
  const StagePlan& plan_;
  StageScratch& scratch_;
  const int warps_;
  /// This warp's first piece in the next move.
  int next_;
  int entries_ = 0;
  int first_expert_ = 0;
  int tile_experts_ = 0;
  const int32_t* ends_ = nullptr;
};

}  // namespace expertd
