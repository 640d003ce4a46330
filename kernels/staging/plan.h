// What to copy between a caller's buffers and a lane's staging area. The host makes the plan from
// the command alone, so a graph can replay it; which rows are used is read when the plan runs.
#pragma once

#include "kernels/abi/formats.h"

namespace expertd {

/// The most that a warp copies at a time.
constexpr int kPieceBytes = 2048;
constexpr int kWordBytes = sizeof(uint32_t);

/// Which rows of a buffer move.
enum class Rows : int32_t {
  kAll,
  /// The first rows, as many as the plan has entries.
  kEntries,
  /// The first rows of each expert, as many as `expert_counts` says.
  kOfExperts,
  /// Those that the plan's entries name in `received`.
  kReceived,
};

/// One side of a move. Addresses and pitches are in bytes, and are multiples of a word.
struct Strided {
  std::byte* base;
  int32_t row_pitch;
  int32_t word_pitch;
};

struct Move {
  /// With no base, the rows are zeroed.
  Strided from;
  Strided to;
  Rows which;
  /// How many rows the buffer has, or with Rows::kOfExperts each expert, which then takes `rows *
  /// row_bytes` on both sides. Rows that a count or handle names beyond these are skipped.
  int32_t rows;
  int32_t row_bytes;
  /// A row is cut into 2^cuts pieces of `piece_bytes`. If that is 0, the rows are contiguous on
  /// both sides and are cut as one range.
  int16_t cuts;
  int16_t piece_bytes;
};

struct StagePlan {
  /// Enough for all of a dispatch's outputs, with its handle in three parts.
  static constexpr int kMaxMoves = 13;

  int32_t move_count;
  /// The entries are the sum of `terms` counts, but at most `max_entries`.
  int32_t terms;
  const int32_t* entry_counts;
  int32_t max_entries;
  /// [entries][topk]
  int32_t topk;
  const Received* received;
  /// [experts], each taken as at most `max_entries`. There are none unless a move needs them.
  const int32_t* expert_counts;
  int32_t experts;
  /// Sizes the grid: the number of pieces to expect if routing is uniform.
  int64_t likely_pieces;
  Move moves[kMaxMoves];
};

/// The copies around one command.
struct Staging {
  StagePlan before;
  StagePlan after;
};

}  // namespace expertd
