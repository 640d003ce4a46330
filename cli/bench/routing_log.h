// A router's output as vLLM users log it: JSON lines, one token each.
#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd::cli {

struct RoutingLog {
  int topk = 0;
  int experts = 0;
  /// [tokens][topk]; -1 means no expert.
  std::vector<int32_t> ids;

  int64_t tokens() const { return static_cast<int64_t>(ids.size()) / topk; }

  /// The length of the opening run of tokens that all choose the same experts, which is vLLM's
  /// warm-up; 0 if the run is short enough to be chance.
  int64_t WarmUpTokens() const;
};

/// What the user has said of the log. The log must agree.
struct RoutingFlags {
  std::optional<int> topk;
  std::optional<int> experts;
};

/// The expert count is the flag's, else the header's `num_experts`, else 1 + the largest id.
/// An error names the line, the value and the cause.
absl::StatusOr<RoutingLog> ParseRoutingLog(std::istream& lines, const RoutingFlags& flags);
absl::StatusOr<RoutingLog> ReadRoutingLog(const std::string& path, const RoutingFlags& flags);

}  // namespace expertd::cli
