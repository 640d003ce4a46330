#include "reference/batch.h"

#include <algorithm>
#include <cstring>

#include "reference/hash.h"
#include "reference/vectorize.h"

namespace expertd::reference {
namespace {

enum Stream { kValues, kScales, kWeights };

uint64_t KeyOf(const Batch& batch, Stream stream, int rank, int token) {
  return Hash({static_cast<int64_t>(batch.seed), stream, rank, token});
}

void MakeSpecial(int kind, uint64_t key, std::span<Bf16> row) {
  Bf16& one = row[key % row.size()];
  switch (kind) {
    case 0: std::ranges::fill(row, 0); break;
    case 2: one = (one & 0x8000) | kBf16Infinity; break;
    case 4: one = kBf16Nan; break;
    case 5:
      for (Bf16& value : row) value = ToBf16(FromBf16(value) * 0x1p-22F);
      break;
    case 6: one = kBf16Infinity - 1; break;
    default: break;
  }
}

}  // namespace

std::span<const int32_t> Batch::IdsOf(int rank, int token) const {
  return std::span(ids[rank]).subspan(static_cast<size_t>(token) * shape.topk, shape.topk);
}

int Batch::FirstExpert(int rank) const {
  return rank * (shape.experts / ranks()) + std::min(rank, shape.experts % ranks());
}

int Batch::RankOf(int expert) const {
  int rank = 0;
  while (FirstExpert(rank + 1) <= expert) ++rank;
  return rank;
}

int Batch::out_row_bytes() const {
  if (to_fp4()) return shape.hidden / 2;
  return shape.hidden * (shape.format == EXPERTD_FORMAT_BF16 ? 2 : 1);
}

int Batch::scale_words() const {
  if (to_fp4()) return (shape.hidden + 63) / 64;
  if (shape.format == EXPERTD_FORMAT_BYTES) return shape.scale_words;
  if (shape.format == EXPERTD_FORMAT_BF16) return 0;
  if (shape.format == EXPERTD_FORMAT_FP8 && shape.scale_words != 0) return shape.scale_words;
  return (shape.hidden + 127) / 128;
}

void Batch::Values(int rank, int token, std::span<Bf16> row) const {
  const uint64_t key = KeyOf(*this, kValues, rank, token);
  Vectorized([key, row] {
    for (size_t first = 0; first < row.size(); first += 128) {
      // Neighbouring blocks differ in scale, and each spans enough to reach FP8's subnormals.
      const uint32_t least = (110 << 7) + Noise(~key, first) % (6 << 7);
      for (size_t i = first; i < std::min(first + 128, row.size()); ++i) {
        const uint32_t noise = Noise(key, i);
        row[i] = static_cast<Bf16>((noise & 0x8000) | (least + (noise >> 21)));
      }
    }
  });
  if (special_values) MakeSpecial(token % 8, key, row);
}

void Batch::Fp8Values(int rank, int token, std::span<Fp8> row, std::span<float> scales) const {
  const uint64_t key = KeyOf(*this, kValues, rank, token);
  Vectorized([key, row] {
    for (size_t i = 0; i < row.size(); ++i) {
      const auto value = static_cast<Fp8>(Noise(key, i) >> 24);
      row[i] = IsFp8Nan(value) ? 0 : value;
    }
  });
  const uint64_t scale_key = KeyOf(*this, kScales, rank, token);
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] = std::bit_cast<float>((96 + (Noise(scale_key, i) >> 26)) << 23);
  }
}

float Batch::Weight(int rank, int token, int k) const {
  return static_cast<float>(Noise(KeyOf(*this, kWeights, rank, token), k) >> 8) * 0x1p-24F;
}

float Batch::GlobalScale(int rank) const {
  // Powers of two put values on the very ties of E2M1.
  constexpr float kScales[] = {64.0F, 37.3F, 0x1p-8F, 2000.0F};
  return kScales[(seed + rank) % std::size(kScales)];
}

Batch MakeBatch(const expertd_shape& shape, const std::vector<int>& tokens, Routing routing,
                uint64_t seed) {
  Batch batch{.shape = shape, .seed = seed};
  for (int rank = 0; rank < std::ssize(tokens); ++rank) {
    batch.ids.push_back(MakeIds(routing, seed, rank, tokens[rank], shape.experts, shape.topk));
  }
  return batch;
}

Inputs MakeInputs(const Batch& batch, int rank) {
  const bool fp8 = batch.opaque();
  const size_t tokens = batch.tokens(rank);
  const size_t bytes = batch.in_row_bytes();
  const size_t words = fp8 ? batch.scale_words() : 0;
  Inputs inputs{std::vector<uint8_t>(tokens * bytes), std::vector<float>(tokens * words)};
  if (batch.to_fp4() && tokens != 0) inputs.x_scales = {batch.GlobalScale(rank)};
  std::vector<Bf16> values(batch.shape.hidden);
  for (int token = 0; token < batch.tokens(rank); ++token) {
    const auto row = std::span(inputs.x).subspan(token * bytes, bytes);
    if (fp8) {
      batch.Fp8Values(rank, token, row, std::span(inputs.x_scales).subspan(token * words, words));
    } else {
      batch.Values(rank, token, values);
      std::memcpy(row.data(), values.data(), bytes);
    }
    for (int k = 0; k < batch.shape.topk; ++k) {
      inputs.weights.push_back(batch.Weight(rank, token, k));
    }
  }
  return inputs;
}

}  // namespace expertd::reference
