// The fixtures of the suite, and what most of its tests need.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/operations/combine.h"
#include "tests/operations/groups.h"
#include "tests/support/status.h"

namespace expertd::test {

using reference::Batch;
using reference::Routing;

inline constexpr std::array kLayouts = {EXPERTD_LAYOUT_TOKEN, EXPERTD_LAYOUT_EXPERT};
inline constexpr std::array kFormats = {EXPERTD_FORMAT_BF16, EXPERTD_FORMAT_FP8,
                                        EXPERTD_FORMAT_CAST_FP8, EXPERTD_FORMAT_CAST_FP8_POW2};

/// The most tokens with which a fused combine in the expert layout sends its rows unsummed.
constexpr int kMaxRawTokens = 16;
/// The most tokens with which a dispatch in the expert layout pushes its rows.
constexpr int kMaxPushedTokens = 256;

/// A join takes seconds on a GPU, so a test runs several cases in one group, each a function.
class Suite : public testing::TestWithParam<Mode> {
 protected:
  struct Case {
    const char* name;
    /// Either of them; the second runs once in each layout.
    void (*once)(Rank&) = nullptr;
    void (*in_layout)(Rank&, expertd_layout) = nullptr;

    Case(const char* name, void (*body)(Rank&)) : name(name), once(body) {}
    Case(const char* name, void (*body)(Rank&, expertd_layout)) : name(name), in_layout(body) {}
  };

  static void RunCases(const GroupOptions& group, const std::vector<Case>& cases);
};

#define CASE(function) Case(#function, function)

/// A suite that skips its GPU tests under MPS.
class SuiteWithoutMps : public Suite {
 protected:
  void SetUp() override;
};

/// Short, with at most 8 ranks and no fault that breaks a group.
class Operations : public Suite {};
/// More than 8 ranks, whose workers and engines would fill an MPS server.
class ManyRanks : public SuiteWithoutMps {};
/// Groups that span daemons whatever the environment says.
class Nodes : public Suite {};
/// Thousands of operations, many joins or gigabytes: on a GPU, too slow without MPS.
class Long : public Suite {};
/// Timeouts and other faults that break a group.
class Faults : public SuiteWithoutMps {};

/// A batch with `shape.max_tokens` set to the largest of `tokens`, unless it is given. Where
/// the environment asks for more ranks, the counts repeat.
Batch BatchOf(expertd_shape shape, const std::vector<int>& tokens,
              Routing routing = Routing::kUniform, uint64_t seed = 1);
/// Unequal counts for the group's ranks, the largest being `most`.
std::vector<int> UpTo(const Rank& rank, int most);
/// A batch that costs little, for tests that are not about shapes.
Batch SmallBatch(const Rank& rank, expertd_layout layout, uint64_t seed = 1,
                 int largest_batch = 20);

/// Dispatches and combines, and checks every value. It issues both whatever the first one yields,
/// which keeps the ranks in step.
testing::AssertionResult RoundTrip(Rank& rank, const Batch& batch, const Options& options = {});

/// "rank 2", as errors name it.
std::string RankName(int rank);

}  // namespace expertd::test
