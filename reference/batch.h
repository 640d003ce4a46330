// The inputs of a whole group for one dispatch and its combine.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "expertd/expertd.h"
#include "reference/numbers.h"
#include "reference/routing.h"

namespace expertd::reference {

/// Only the routing is stored. Every other input is a function of `seed`, the rank and the token,
/// so a rank can work out what it should receive without holding its peers' rows.
struct Batch {
  expertd_shape shape{};
  uint64_t seed = 0;
  /// By rank: [tokens][topk].
  std::vector<std::vector<int32_t>> ids;
  /// Of every eight rows, one is all zeros, one has an Inf, one a NaN, one only tiny values, and
  /// one the largest BF16 value.
  bool special_values = false;
  /// Each node's first rank, where nodes add up their parts in a combine. Empty means one node.
  std::vector<int> node_starts;
  /// Ranks whose parts a combine goes without.
  std::vector<int> missing_parts;
  /// Experts that the `ids` of an expert-layout combine no longer name. Their rows hold NaN.
  std::vector<int> left_out;
  /// As in expertd_dispatch_args and expertd_combine_args.
  int alignment = 0;
  expertd_sum sum = EXPERTD_SUM_BIASES_LAST;

  int ranks() const { return static_cast<int>(ids.size()); }
  int tokens(int rank) const { return static_cast<int>(ids[rank].size() / shape.topk); }
  std::span<const int32_t> IdsOf(int rank, int token) const;

  int FirstExpert(int rank) const;
  int LocalExperts(int rank) const { return FirstExpert(rank + 1) - FirstExpert(rank); }
  int RankOf(int expert) const;

  bool by_token() const { return shape.layout == EXPERTD_LAYOUT_TOKEN; }
  bool by_expert() const { return shape.layout == EXPERTD_LAYOUT_EXPERT; }
  bool expanded() const { return shape.layout == EXPERTD_LAYOUT_EXPANDED; }
  /// Whether a dispatch takes rows of bytes, with their scales, and only copies them.
  bool opaque() const {
    return shape.format == EXPERTD_FORMAT_FP8 || shape.format == EXPERTD_FORMAT_BYTES;
  }
  bool to_fp4() const { return shape.format == EXPERTD_FORMAT_CAST_NVFP4; }

  /// Bytes in a row of a dispatch's `x`, and of its `out`.
  int in_row_bytes() const { return shape.hidden * (opaque() ? 1 : 2); }
  int out_row_bytes() const;
  /// Scales for each delivered row; 0 with BF16.
  int scale_words() const;

  /// A token's values, as many as `row` holds.
  void Values(int rank, int token, std::span<Bf16> row) const;
  /// A token's row and scales if they are opaque(). The scales are powers of two.
  void Fp8Values(int rank, int token, std::span<Fp8> row, std::span<float> scales) const;
  float Weight(int rank, int token, int k) const;
  /// A rank's `x_scales` in the NVFP4 cast. The ranks' range from making blocks vanish to
  /// saturating them.
  float GlobalScale(int rank) const;
};

/// `tokens` has an entry for each rank.
Batch MakeBatch(const expertd_shape& shape, const std::vector<int>& tokens, Routing routing,
                uint64_t seed);

/// One rank's dense inputs, named as in expertd_dispatch_args. Combine takes the same `weights`.
struct Inputs {
  std::vector<uint8_t> x;
  std::vector<float> x_scales;
  std::vector<float> weights;
};

Inputs MakeInputs(const Batch& batch, int rank);

}  // namespace expertd::reference
