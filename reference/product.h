// The order in which a kernel that signals its rows might write a combine's `x`.
#pragma once

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "reference/dispatch.h"

namespace expertd::reference {

/// Bytes of `x` that are written at once. Their signal then becomes `raised`.
struct Tile {
  int64_t offset;
  int64_t bytes;
  int signal;
  int32_t raised;
};

/// The signals that a rank has if each stands for so many `rows`, with 0 for all of an expert's.
inline int SignalCount(const Batch& batch, int rank, int rows) {
  const int capacity = batch.ranks() * batch.shape.max_tokens;
  return batch.LocalExperts(rank) * (rows == 0 ? 1 : (capacity + rows - 1) / rows);
}

/// Cuts the used rows of each signal into `value` tiles, and shuffles all. As with DeepGEMM, a
/// signal without rows is never raised.
inline std::vector<Tile> ShuffledTiles(const Batch& batch, int rank, int rows, int value) {
  const int64_t capacity = int64_t{batch.ranks()} * batch.shape.max_tokens;
  const int64_t each = rows == 0 ? capacity : rows;
  const int64_t row_bytes = int64_t{2} * batch.shape.hidden;
  const std::vector<int32_t> counts = MakePlan(batch, rank).expert_counts;
  std::vector<Tile> tiles;
  int signal = 0;
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    for (int64_t first = 0; first < capacity; first += each, ++signal) {
      const int64_t bytes = std::min(each, counts[expert] - first) * row_bytes;
      for (int part = 0; part < value && bytes > 0; ++part) {
        const int64_t begin = bytes * part / value;
        tiles.push_back({(expert * capacity + first) * row_bytes + begin,
                         bytes * (part + 1) / value - begin, signal, 0});
      }
    }
  }
  std::ranges::shuffle(tiles, std::mt19937_64(batch.seed + rank));
  std::map<int, int32_t> raised;
  for (Tile& tile : tiles) tile.raised = ++raised[tile.signal];
  return tiles;
}

}  // namespace expertd::reference
