#include "reference/combine.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "reference/dispatch.h"
#include "reference/hash.h"
#include "reference/vectorize.h"

namespace expertd::reference {
namespace {

/// Whether a row comes back for the id.
bool Returns(const Batch& batch, int id) {
  return id >= 0 && std::ranges::count(batch.missing_parts, batch.RankOf(id)) == 0;
}

bool IsLeftOut(const Batch& batch, int expert) {
  return std::ranges::count(batch.left_out, expert) != 0;
}

/// The ranks that receive a token, in the order in which its ids first name them, or with another
/// order of sums last name them. Where nodes add up their parts, those of a node share a list.
std::vector<std::vector<int>> ReceiversOf(const Batch& batch, int rank, int token) {
  const auto node_of = [&](int of) { return std::ranges::upper_bound(batch.node_starts, of); };
  const bool spans_nodes = node_of(0) != node_of(batch.ranks() - 1);
  const bool by_last = batch.sum != EXPERTD_SUM_BIASES_LAST;
  std::vector<int> ids(batch.IdsOf(rank, token).begin(), batch.IdsOf(rank, token).end());
  if (by_last) std::ranges::reverse(ids);
  std::vector<std::vector<int>> lists;
  for (const int id : ids) {
    if (!Returns(batch, id)) continue;
    const int receiver = batch.RankOf(id);
    const auto list = std::ranges::find_if(lists, [&](const std::vector<int>& ranks) {
      return ranks[0] == receiver || (spans_nodes && node_of(ranks[0]) == node_of(receiver));
    });
    if (list == lists.end()) {
      lists.push_back({receiver});
    } else if (std::ranges::count(*list, receiver) == 0) {
      list->push_back(receiver);
    }
  }
  if (!by_last) return lists;
  std::ranges::reverse(lists);
  for (std::vector<int>& list : lists) std::ranges::reverse(list);
  return lists;
}

/// Biases and x_weights are inputs of ranks that do not exist, which keeps them apart from others.
void BiasRow(const Batch& batch, int rank, int token, int which, std::span<Bf16> row) {
  batch.Values(-1 - 2 * rank - which, token, row);
}

float XWeight(const Batch& batch, int receiver, int source, int token, int k) {
  return batch.Weight(-1 - receiver * batch.ranks() - source, token, k) / 3;
}

/// sum = fma(weight, row, sum)
void Accumulate(float weight, std::span<const Bf16> row, float* sum) {
  Vectorized([weight, row, sum] {
    for (size_t i = 0; i < row.size(); ++i) sum[i] = std::fma(weight, FromBf16(row[i]), sum[i]);
  });
}

void Round(const float* sum, std::span<Bf16> row) {
  Vectorized([sum, row] {
    for (size_t i = 0; i < row.size(); ++i) row[i] = ToBf16(sum[i]);
  });
}

/// Works out one rank's results, a token at a time.
class Combiner {
 public:
  Combiner(const Batch& batch, int rank, const CombineOutputs& outputs)
      : batch_(batch),
        rank_(rank),
        outputs_(outputs),
        values_(batch.shape.hidden),
        row_(batch.shape.hidden),
        part_(batch.shape.hidden),
        node_(batch.shape.hidden),
        total_(batch.shape.hidden) {}

  /// The result lasts until the next call.
  const std::vector<Bf16>& Combine(int token) {
    batch_.Values(rank_, token, values_);
    std::ranges::fill(total_, 0);
    if (batch_.sum != EXPERTD_SUM_BIASES_LAST) AddBiases(token);
    batch_.sum == EXPERTD_SUM_ROUND_ONCE && !batch_.by_token() ? AddRows(token) : AddParts(token);
    if (batch_.sum == EXPERTD_SUM_BIASES_LAST) AddBiases(token);
    Round(total_.data(), row_);
    return row_;
  }

 private:
  void AddBiases(int token) {
    for (const int which : {0, 1}) {
      if (!outputs_.biased[which]) continue;
      BiasRow(batch_, rank_, token, which, row_);
      Accumulate(1, row_, total_.data());
    }
  }

  void AddRows(int token) {
    for (int k = 0; k < batch_.shape.topk; ++k) {
      const int id = batch_.IdsOf(rank_, token)[k];
      if (Returns(batch_, id)) Add(Weight(token, k), id, total_);
    }
  }

  void AddParts(int token) {
    for (const std::vector<int>& receivers : ReceiversOf(batch_, rank_, token)) {
      std::ranges::fill(node_, 0);
      for (const int receiver : receivers) {
        SumPart(token, receiver);
        Round(part_.data(), row_);
        Accumulate(1, row_, node_.data());
      }
      Round(node_.data(), row_);
      Accumulate(1, row_, total_.data());
    }
  }

  float Weight(int token, int k) const {
    if (outputs_.weighted) return batch_.Weight(rank_, token, k);
    const auto ids = batch_.IdsOf(rank_, token);
    return batch_.expanded() && std::ranges::count(ids.first(k), ids[k]) != 0 ? 0 : 1;
  }

  void SumPart(int token, int receiver) {
    std::ranges::fill(part_, 0);
    float weights = 0;
    for (int k = 0; k < batch_.shape.topk; ++k) {
      const int id = batch_.IdsOf(rank_, token)[k];
      if (id < 0 || batch_.RankOf(id) != receiver) continue;
      weights += Weight(token, k);
      if (!batch_.by_token()) Add(Weight(token, k), id, part_);
    }
    if (batch_.by_token()) Add(outputs_.weighted ? weights : 1, receiver, part_);
  }

  void Add(float weight, int expert, std::vector<float>& sum) {
    if (IsLeftOut(batch_, expert)) return;
    row_ = values_;
    RunExpert(expert, row_);
    Accumulate(weight, row_, sum.data());
  }

  const Batch& batch_;
  const int rank_;
  const CombineOutputs& outputs_;
  std::vector<Bf16> values_;
  std::vector<Bf16> row_;
  std::vector<float> part_;
  std::vector<float> node_;
  std::vector<float> total_;
};

absl::Status CheckRow(int rank, int token, const Bf16* found, const std::vector<Bf16>& wanted) {
  if (std::memcmp(found, wanted.data(), wanted.size() * sizeof(Bf16)) == 0) return absl::OkStatus();
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (found[i] == wanted[i] || (IsBf16Nan(found[i]) && IsBf16Nan(wanted[i]))) continue;
    return absl::DataLossError(absl::StrFormat(
        "combine on rank %d: value %d of token %d is %g (0x%04x), not %g (0x%04x)", rank, i, token,
        FromBf16(found[i]), found[i], FromBf16(wanted[i]), wanted[i]));
  }
  return absl::OkStatus();
}

absl::Status CheckWeights(const Batch& batch, int rank, int token, const float* found) {
  const auto lists = ReceiversOf(batch, rank, token);
  for (int k = 0; k < batch.shape.topk; ++k) {
    float wanted = 0;
    for (const std::vector<int>& receivers : lists) {
      float node = 0;
      for (const int receiver : receivers) node += XWeight(batch, receiver, rank, token, k);
      wanted += node;
    }
    if (const int id = batch.IdsOf(rank, token)[k]; batch.expanded()) {
      wanted = Returns(batch, id) ? XWeight(batch, batch.RankOf(id), rank, token, id) : 0;
    }
    if (found[k] == wanted) continue;
    return absl::DataLossError(
        absl::StrFormat("combine on rank %d: out_weights[%d] of token %d is %.9g, not %.9g", rank,
                        k, token, found[k], wanted));
  }
  return absl::OkStatus();
}

}  // namespace

void RunExpert(int expert, std::span<Bf16> row) {
  Vectorized([key = Hash({expert}), row] {
    for (size_t i = 0; i < row.size(); ++i) {
      // Either sign, and a magnitude from 1/2 to 2.
      const auto gain = std::bit_cast<float>((Noise(key, i) & 0x80ffffff) | 0x3f000000);
      row[i] = ToBf16(FromBf16(row[i]) * gain);
    }
  });
}

std::vector<Bf16> MakeExpertOutputs(const Batch& batch, int rank) {
  const size_t hidden = batch.shape.hidden;
  const std::vector<Delivery> deliveries = MakePlan(batch, rank).deliveries;
  std::vector<Bf16> rows(deliveries.size() * hidden);
  for (size_t i = 0; i < deliveries.size(); ++i) {
    const auto row = std::span(rows).subspan(i * hidden, hidden);
    batch.Values(deliveries[i].source, deliveries[i].token, row);
    const int expert = batch.by_token() ? rank : batch.FirstExpert(rank) + deliveries[i].expert;
    RunExpert(expert, row);
    if (IsLeftOut(batch, expert)) std::ranges::fill(row, ToBf16(NAN));
  }
  return rows;
}

std::vector<float> MakeXWeights(const Batch& batch, int rank) {
  std::vector<float> weights;
  for (const Delivery& row : MakePlan(batch, rank).deliveries) {
    if (batch.expanded()) {
      weights.resize(row.row, NAN);
      weights.push_back(
          XWeight(batch, rank, row.source, row.token, batch.FirstExpert(rank) + row.expert));
      continue;
    }
    for (int k = 0; k < batch.shape.topk; ++k) {
      weights.push_back(XWeight(batch, rank, row.source, row.token, k));
    }
  }
  return weights;
}

std::vector<Bf16> MakeBias(const Batch& batch, int rank, int which) {
  const size_t hidden = batch.shape.hidden;
  std::vector<Bf16> rows(batch.tokens(rank) * hidden);
  for (int token = 0; token < batch.tokens(rank); ++token) {
    BiasRow(batch, rank, token, which, std::span(rows).subspan(token * hidden, hidden));
  }
  return rows;
}

GivenIds MakeGivenIds(const Batch& batch, int rank) {
  const int topk = batch.shape.topk;
  GivenIds given;
  for (int token = 0; token < batch.tokens(rank); ++token) {
    for (int place = 0; place < topk; ++place) {
      const int k = token % 2 == 0 ? place : topk - 1 - place;
      const int id = batch.IdsOf(rank, token)[k];
      given.ids.push_back(IsLeftOut(batch, id) ? -1 : id);
      given.weights.push_back(IsLeftOut(batch, id) ? NAN : batch.Weight(rank, token, k));
    }
  }
  return given;
}

absl::Status CheckCombine(const Batch& batch, int rank, const CombineOutputs& outputs) {
  Combiner combiner(batch, rank, outputs);
  absl::Status status;
  for (int token = 0; status.ok() && token < batch.tokens(rank); ++token) {
    const Bf16* found = static_cast<const Bf16*>(outputs.out) + int64_t{token} * batch.shape.hidden;
    status = CheckRow(rank, token, found, combiner.Combine(token));
    if (status.ok() && outputs.out_weights != nullptr) {
      const float* weights = outputs.out_weights + int64_t{token} * batch.shape.topk;
      status = CheckWeights(batch, rank, token, weights);
    }
  }
  return status;
}

}  // namespace expertd::reference
