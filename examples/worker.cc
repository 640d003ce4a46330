// One rank of a toy mixture-of-experts layer, on the CPU. With expertd running:
//
//   example_worker 0 2 & example_worker 1 2

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "expertd/client.h"

namespace {

constexpr int kTokens = 4;
constexpr int kHidden = 64;
constexpr int kTopk = 2;
constexpr int kLocalExperts = 2;

// BF16 is the top half of a float. All values here are small enough to be exact in it.
uint16_t ToBf16(float value) { return std::bit_cast<uint32_t>(value) >> 16; }
float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float Expert(int expert, float value) { return value * static_cast<float>(expert % 4 + 1); }

absl::Status RunLayer(int rank, int ranks) {
  // With the inline placement, buffers may lie anywhere.
  auto group = expertd::Group::Join(
      {.group = "example", .rank = rank, .ranks = ranks, .placement = EXPERTD_PLACEMENT_INLINE});
  if (!group.ok()) return group.status();

  const expertd_shape shape = {.layout = EXPERTD_LAYOUT_EXPERT,
                               .hidden = kHidden,
                               .experts = kLocalExperts * ranks,
                               .topk = kTopk,
                               .max_tokens = kTokens};
  std::vector<uint16_t> x(kTokens * kHidden);
  for (int i = 0; i < kTokens * kHidden; ++i) x[i] = ToBf16(static_cast<float>((rank + i) % 7));
  std::vector<int32_t> ids(kTokens * kTopk);
  for (int i = 0; i < kTokens * kTopk; ++i) ids[i] = (rank + 3 * i) % shape.experts;
  const std::vector<float> weights(ids.size(), 1.0F / kTopk);

  const auto handle_bytes = expertd::Group::HandleBytes(shape, ranks, kTokens, /*capacity=*/0);
  if (!handle_bytes.ok()) return handle_bytes.status();
  std::vector<std::byte> handle(*handle_bytes);
  const int values_per_expert = ranks * kTokens * kHidden;
  std::vector<uint16_t> rows(kLocalExperts * values_per_expert);
  std::vector<int32_t> counts(kLocalExperts);
  absl::Status status = group->Dispatch({.shape = shape,
                                         .tokens = kTokens,
                                         .x = x.data(),
                                         .ids = ids.data(),
                                         .handle = handle.data(),
                                         .out = rows.data(),
                                         .expert_counts = counts.data()});
  status.Update(group->Quiet());
  if (!status.ok()) return status;

  for (int local = 0; local < kLocalExperts; ++local) {
    for (int i = 0; i < counts[local] * kHidden; ++i) {
      uint16_t& value = rows[local * values_per_expert + i];
      value = ToBf16(Expert(rank * kLocalExperts + local, FromBf16(value)));
    }
  }

  std::vector<uint16_t> y(x.size());
  status = group->Combine({.shape = shape,
                           .tokens = kTokens,
                           .handle = handle.data(),
                           .x = rows.data(),
                           .weights = weights.data(),
                           .out = y.data()});
  status.Update(group->Quiet());
  if (!status.ok()) return status;

  for (int i = 0; i < kTokens * kHidden; ++i) {
    const int first = i / kHidden * kTopk;
    float wanted = 0;
    for (int k = first; k < first + kTopk; ++k)
      wanted += weights[k] * Expert(ids[k], FromBf16(x[i]));
    if (FromBf16(y[i]) != wanted) return absl::DataLossError("a combined value is wrong");
  }
  return group->Leave();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " RANK RANKS\n";
    return 2;
  }
  const int rank = std::atoi(argv[1]);
  if (const absl::Status status = RunLayer(rank, std::atoi(argv[2])); !status.ok()) {
    std::cerr << status << "\n";
    return 1;
  }
  std::cout << "rank " << rank << ": all " << kTokens << " tokens came back right\n";
}
