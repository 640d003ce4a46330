#include "reference/dispatch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "reference/nvfp4.h"
#include "reference/vectorize.h"

namespace expertd::reference {
namespace {

constexpr int kBlock = 128;

/// A description of a difference, or nothing.
using Difference = std::optional<std::string>;

int64_t RoundUp(int64_t count, int multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

/// The token and expanded layouts count as one expert.
int Sections(const Batch& batch, int rank) {
  return batch.by_expert() ? batch.LocalExperts(rank) : 1;
}

int64_t SectionRows(const Batch& batch, int capacity) {
  return batch.by_expert() ? int64_t{batch.ranks()} * batch.shape.max_tokens : capacity;
}

int LocalId(const Batch& batch, int rank, int id) {
  const int local = id - batch.FirstExpert(rank);
  return local >= 0 && local < batch.LocalExperts(rank) ? local : -1;
}

/// Returns the block's scale, which is NaN if the block is not finite.
float CastBlock(std::span<const Bf16> values, bool power_of_two, Fp8* bytes) {
  Bf16 top = 0;
  for (const Bf16 value : values) top = std::max<Bf16>(top, value & 0x7fff);
  if (top >= kBf16Infinity) {
    std::fill_n(bytes, values.size(), kFp8Nan);
    return NAN;
  }
  const float largest = std::max(FromBf16(top), 1e-4F);
  float scale = largest / kFp8Largest;
  float factor = kFp8Largest / largest;
  if (power_of_two) {
    int exponent = 0;
    if (std::frexp(scale, &exponent) != 0.5F) scale = std::ldexp(1.0F, exponent);
    factor = 1 / scale;
  }
  Vectorized([values, factor, bytes] {
    for (size_t i = 0; i < values.size(); ++i) bytes[i] = ToFp8(FromBf16(values[i]) * factor);
  });
  return scale;
}

class Checker {
 public:
  Checker(const Batch& batch, int rank, const DispatchOutputs& outputs)
      : batch_(batch),
        rank_(rank),
        outputs_(outputs),
        section_rows_(SectionRows(batch, outputs.capacity)),
        values_(batch.shape.hidden),
        bytes_(batch.out_row_bytes()),
        scales_(batch.scale_words()) {}

  Difference Check() {
    const Plan plan = MakePlan(batch_, rank_);
    if (auto d = CheckCounts("expert_counts", outputs_.expert_counts, plan.expert_counts)) return d;
    if (auto d = CheckCounts("source_counts", outputs_.source_counts, plan.source_counts)) return d;
    if (auto d = CheckCounts("expert_ends", outputs_.expert_ends, plan.expert_ends)) return d;
    if (auto d = CheckUsedRows(plan)) return d;
    return CheckUnusedRows(plan);
  }

 private:
  static Difference CheckCounts(std::string_view name, const int32_t* found,
                                const std::vector<int32_t>& wanted) {
    for (size_t i = 0; found != nullptr && i < wanted.size(); ++i) {
      if (found[i] != wanted[i]) {
        return absl::StrFormat("%s[%d] is %d, not %d", name, i, found[i], wanted[i]);
      }
    }
    return {};
  }

  Difference CheckUsedRows(const Plan& plan) {
    if (plan.capacity > outputs_.capacity) {
      if (!outputs_.out && !outputs_.out_ids && !outputs_.out_tokens && !outputs_.out_weights) {
        return {};
      }
      return absl::StrFormat("%d rows do not fit %d", plan.capacity, outputs_.capacity);
    }
    for (int64_t i = 0; i < std::ssize(plan.deliveries); ++i) {
      const Delivery& row = plan.deliveries[i];
      Difference d = CheckRouting(row);
      if (!d && outputs_.out != nullptr) d = CheckValues(row, outputs_.packed ? i : row.row);
      if (d) {
        return absl::StrFormat("row %d (token %d of rank %d): %s", row.row, row.token, row.source,
                               *d);
      }
    }
    return {};
  }

  Difference CheckUnusedRows(const Plan& plan) const {
    auto used = plan.deliveries.begin();
    for (int64_t row = 0; row < Sections(batch_, rank_) * section_rows_; ++row) {
      if (used != plan.deliveries.end() && used->row == row) {
        ++used;
      } else if (auto d = CheckUnused(row, batch_.expanded() && row < plan.capacity)) {
        return absl::StrFormat("unused row %d: %s", row, *d);
      }
    }
    return {};
  }

  Difference CheckRouting(const Delivery& row) const {
    if (outputs_.out_tokens != nullptr && outputs_.out_tokens[row.row] != row.token) {
      return absl::StrFormat("out_tokens is %d", outputs_.out_tokens[row.row]);
    }
    if (batch_.expanded()) return CheckRowWeight(row);
    for (int k = 0; k < batch_.shape.topk; ++k) {
      const int id = LocalId(batch_, rank_, batch_.IdsOf(row.source, row.token)[k]);
      if (outputs_.out_ids != nullptr && Id(row.row, k) != id) {
        return absl::StrFormat("out_ids[%d] is %d, not %d", k, Id(row.row, k), id);
      }
      if (outputs_.out_weights == nullptr) continue;
      const float found = outputs_.out_weights[row.row * batch_.shape.topk + k];
      const float wanted = id < 0 ? 0 : batch_.Weight(row.source, row.token, k);
      if (found != wanted) {
        return absl::StrFormat("out_weights[%d] is %.9g, not %.9g", k, found, wanted);
      }
    }
    return {};
  }

  Difference CheckRowWeight(const Delivery& row) const {
    float wanted = 0;
    for (int k = 0; k < batch_.shape.topk; ++k) {
      if (LocalId(batch_, rank_, batch_.IdsOf(row.source, row.token)[k]) != row.expert) continue;
      wanted += batch_.Weight(row.source, row.token, k);
    }
    if (outputs_.out_weights == nullptr || outputs_.out_weights[row.row] == wanted) return {};
    return absl::StrFormat("out_weights is %.9g, not %.9g", outputs_.out_weights[row.row], wanted);
  }

  Difference CheckValues(const Delivery& row, int64_t position) {
    Expect(row);
    const uint8_t* found = Row(position);
    for (int word = 0; outputs_.out_scales != nullptr && word < std::ssize(scales_); ++word) {
      const float scale = Scale(row.row, word);
      if (batch_.to_fp4()) {
        uint32_t bits[2];
        std::memcpy(&bits[0], ScaleAddress(row.row, word), sizeof bits[0]);
        std::memcpy(&bits[1], &scales_[word], sizeof bits[1]);
        if (bits[0] == bits[1]) continue;
        return absl::StrFormat("scale word %d is 0x%08x, not 0x%08x", word, bits[0], bits[1]);
      }
      if (std::isnan(scales_[word])) {
        // A value is its byte times the scale, so any bytes are right under a scale of NaN.
        const int first = word * kBlock;
        const int count = std::min(kBlock, batch_.shape.hidden - first);
        if (std::isnan(scale)) std::memcpy(&bytes_[first], found + first, count);
      } else if (scale != scales_[word]) {
        return absl::StrFormat("scale %d is %.9g, not %.9g", word, scale, scales_[word]);
      }
    }
    if (std::memcmp(found, bytes_.data(), bytes_.size()) == 0) return {};
    for (size_t i = 0; i < bytes_.size(); ++i) {
      const bool both_nan =
          !scales_.empty() && !batch_.to_fp4() && IsFp8Nan(found[i]) && IsFp8Nan(bytes_[i]);
      if (found[i] != bytes_[i] && !both_nan) {
        return absl::StrFormat("byte %d of out is 0x%02x, not 0x%02x", i, found[i], bytes_[i]);
      }
    }
    return {};
  }

  /// `pads` tells that the row is in an expert's padding.
  Difference CheckUnused(int64_t row, bool pads) const {
    for (int k = 0; outputs_.out_ids != nullptr && k < batch_.shape.topk; ++k) {
      if (Id(row, k) != -1) return absl::StrFormat("out_ids[%d] is %d, not -1", k, Id(row, k));
    }
    if (outputs_.padding == EXPERTD_PADDING_ZERO_ALL ||
        (pads && outputs_.padding == EXPERTD_PADDING_ZERO)) {
      return CheckFilled(row, 0, 0xff, true);
    }
    if (!outputs_.poison || (pads && outputs_.staged)) return {};
    const bool scales = !outputs_.staged || outputs_.scale_layout != EXPERTD_SCALES_TILED;
    return CheckFilled(row, *outputs_.poison, *outputs_.poison, scales);
  }

  /// `out_tokens` is made of `token_byte`, and the rest of `byte`.
  Difference CheckFilled(int64_t row, uint8_t byte, uint8_t token_byte, bool scales) const {
    const auto differs = [](const char* name, uint8_t wanted) {
      return absl::StrFormat("%s is not all 0x%02x", name, wanted);
    };
    if (outputs_.out != nullptr && !outputs_.packed && !AllOf(Row(row), bytes_.size(), byte)) {
      return differs("out", byte);
    }
    if (outputs_.out_tokens != nullptr &&
        !AllOf(outputs_.out_tokens + row, sizeof(int32_t), token_byte)) {
      return differs("out_tokens", token_byte);
    }
    if (batch_.expanded() && outputs_.out_weights != nullptr &&
        !AllOf(outputs_.out_weights + row, sizeof(float), byte)) {
      return differs("out_weights", byte);
    }
    if (!scales) return {};
    const size_t scale_bytes = outputs_.scale_layout == EXPERTD_SCALES_UE8M0 ? 1 : sizeof(float);
    for (int word = 0; outputs_.out_scales != nullptr && word < std::ssize(scales_); ++word) {
      if (!AllOf(ScaleAddress(row, word), scale_bytes, byte)) return differs("out_scales", byte);
    }
    return {};
  }

  /// Sets bytes_ and scales_ to what the row should hold.
  void Expect(const Delivery& row) {
    if (batch_.opaque()) {
      return batch_.Fp8Values(row.source, row.token, bytes_, scales_);
    }
    batch_.Values(row.source, row.token, values_);
    if (batch_.to_fp4()) {
      return CastToNvfp4(values_, batch_.GlobalScale(row.source), bytes_,
                         std::as_writable_bytes(std::span(scales_)));
    }
    if (scales_.empty()) std::memcpy(bytes_.data(), values_.data(), bytes_.size());
    for (size_t word = 0; word < scales_.size(); ++word) {
      const size_t first = word * kBlock;
      const size_t count = std::min<size_t>(kBlock, values_.size() - first);
      scales_[word] =
          CastBlock(std::span(values_).subspan(first, count),
                    batch_.shape.format == EXPERTD_FORMAT_CAST_FP8_POW2, &bytes_[first]);
    }
  }

  static bool AllOf(const void* data, size_t size, uint8_t byte) {
    const auto* bytes = static_cast<const uint8_t*>(data);
    return bytes[0] == byte && std::memcmp(bytes, bytes + 1, size - 1) == 0;
  }

  const uint8_t* Row(int64_t position) const {
    return static_cast<const uint8_t*>(outputs_.out) + position * batch_.out_row_bytes();
  }

  int64_t Id(int64_t row, int k) const {
    const int64_t index = row * batch_.shape.topk + k;
    return outputs_.id_type == EXPERTD_IDS_INT64
               ? static_cast<const int64_t*>(outputs_.out_ids)[index]
               : static_cast<const int32_t*>(outputs_.out_ids)[index];
  }

  const uint8_t* ScaleAddress(int64_t row, int word) const {
    const auto* base = static_cast<const uint8_t*>(outputs_.out_scales);
    const int64_t words = std::ssize(scales_);
    const int64_t section = row / section_rows_;
    const int64_t within = row % section_rows_;
    if (outputs_.scale_layout == EXPERTD_SCALES_BY_ROW) return base + 4 * (row * words + word);
    if (outputs_.scale_layout == EXPERTD_SCALES_TILED) {
      const int64_t tile = (section * RoundUp(section_rows_, 128) + within) / 128;
      return base + 4 * (((tile * words + word) * 32 + within % 32) * 4 + within % 128 / 32);
    }
    if (outputs_.scale_layout == EXPERTD_SCALES_BY_COLUMN) {
      return base + 4 * ((section * words + word) * section_rows_ + within);
    }
    return base + 4 * ((section * ((words + 3) / 4) + word / 4) * section_rows_ + within) +
           word % 4;
  }

  float Scale(int64_t row, int word) const {
    const uint8_t* address = ScaleAddress(row, word);
    if (outputs_.scale_layout == EXPERTD_SCALES_UE8M0) {
      return *address == 0xff ? NAN : std::ldexp(1.0F, *address - 127);
    }
    float scale = 0;
    std::memcpy(&scale, address, sizeof scale);
    return scale;
  }

  const Batch& batch_;
  const int rank_;
  const DispatchOutputs& outputs_;
  const int64_t section_rows_;
  std::vector<Bf16> values_;
  std::vector<uint8_t> bytes_;
  std::vector<float> scales_;
};

/// Each local expert's rows, not yet numbered, or the one list of the token layout. Fills the
/// counts.
std::vector<std::vector<Delivery>> ListRows(const Batch& batch, int rank, Plan& plan) {
  plan.expert_counts.resize(batch.LocalExperts(rank));
  plan.source_counts.resize(static_cast<size_t>(Sections(batch, rank)) * batch.ranks());
  std::vector<std::vector<Delivery>> lists(batch.by_token() ? 1 : batch.LocalExperts(rank));
  for (int source = 0; source < batch.ranks(); ++source) {
    for (int token = 0; token < batch.tokens(source); ++token) {
      bool comes = false;
      for (const int id : batch.IdsOf(source, token)) {
        const int local = LocalId(batch, rank, id);
        if (local < 0) continue;
        comes = true;
        const int list = batch.by_token() ? 0 : local;
        std::vector<Delivery>& rows = lists[list];
        const bool again =
            !rows.empty() && rows.back().source == source && rows.back().token == token;
        if (!again || batch.by_token()) ++plan.expert_counts[local];
        if (again) continue;
        rows.push_back({0, source, token, list});
        if (batch.by_expert()) ++plan.source_counts[list * batch.ranks() + source];
      }
      if (comes && !batch.by_expert()) ++plan.source_counts[source];
    }
  }
  return lists;
}

std::vector<int32_t> ExpertEnds(const std::vector<int32_t>& counts, int alignment) {
  std::vector<int32_t> ends(2 * counts.size());
  int32_t start = 0;
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    ends[expert] = start + counts[expert];
    start = ends[counts.size() + expert] = static_cast<int32_t>(RoundUp(ends[expert], alignment));
  }
  return ends;
}

}  // namespace

Plan MakePlan(const Batch& batch, int rank) {
  Plan plan;
  const int alignment = std::max(batch.alignment, 1);
  int64_t start = 0;
  for (const std::vector<Delivery>& rows : ListRows(batch, rank, plan)) {
    if (!rows.empty()) plan.runs.push_back({start, std::ssize(plan.deliveries), std::ssize(rows)});
    for (int64_t i = 0; i < std::ssize(rows); ++i)
      plan.deliveries.emplace_back(rows[i]).row = start + i;
    start += batch.by_expert() ? SectionRows(batch, 0)
                               : RoundUp(std::ssize(rows), batch.expanded() ? alignment : 1);
  }
  if (batch.by_expert()) return plan;
  plan.expert_ends = ExpertEnds(plan.expert_counts, alignment);
  plan.capacity = static_cast<int>(start);
  return plan;
}

int64_t OutputRows(const Batch& batch, int rank, int capacity) {
  return Sections(batch, rank) * SectionRows(batch, capacity);
}

int64_t OutputScaleBytes(const Batch& batch, int rank, int capacity, expertd_scale_layout layout) {
  const int words = batch.scale_words();
  if (layout == EXPERTD_SCALES_TILED) {
    return Sections(batch, rank) * RoundUp(SectionRows(batch, capacity), 128) * 4 * words;
  }
  return OutputRows(batch, rank, capacity) * 4 *
         (layout == EXPERTD_SCALES_UE8M0 ? (words + 3) / 4 : words);
}

absl::Status CheckDispatch(const Batch& batch, int rank, const DispatchOutputs& outputs) {
  const Difference difference = Checker(batch, rank, outputs).Check();
  if (!difference) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("dispatch to rank %d: %s", rank, *difference));
}

}  // namespace expertd::reference
