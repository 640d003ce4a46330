// The forms in which the low-latency protocol is compiled.
//
// A small operation's time goes into its instructions. So the calls that servers make have forms of
// their own, in which the compiler knows the layout, the phase and which options are off. They are
// the same source as the general form.
#pragma once

#include <cstring>

#include "kernels/abi/window.h"

namespace expertd::gpu {

/// A form's Fix() overwrites the fields that it assumes with constants. The form serves exactly the
/// commands that Fix() leaves unchanged.
struct AnyCall {
  EXPERTD_HD static void Fix(Op, Command&, Policy&) {}
};

template <Layout kLayout, Phase kPhase, Policy kPolicy = Policy::kFail, bool kStarts = false>
struct UsualCall {
  EXPERTD_HD static void Fix(Op op, Command& command, Policy& policy) {
    policy = kPolicy;
    command.shape.layout = kLayout;
    command.phase = kPhase;
    command.starts = kStarts ? 1 : 0;
    command.in_place = command.after_count = 0;
    command.shape.hidden &= ~15;
    command.x_stride &= ~15;
    command.scale_layout = static_cast<ScaleLayout>(Min(
        static_cast<uint32_t>(command.scale_layout), static_cast<uint32_t>(ScaleLayout::kUe8m0)));
    command.buffers[kXWeights] = 0;
    command.buffers[kBias0] = command.buffers[kBias1] = 0;
    if (kLayout == Layout::kExpert) {
      command.buffers[kOutIds] = command.buffers[kOutWeights] = 0;
      command.buffers[kExpertEnds] = 0;
      if (op == Op::kDispatch) command.buffers[kWeights] = 0;
      if (op == Op::kCombine) command.sum = SumOrder::kBiasesLast;
    } else if (op == Op::kCombine) {
      command.buffers[kIds] = command.buffers[kWeights] = command.buffers[kOutWeights] = 0;
      command.sum = SumOrder::kBiasesFirst;
    }
  }
};

template <class Call>
EXPERTD_HD bool Serves(const Command& command, Policy policy) {
  Command fixed = command;
  Policy fixed_policy = policy;
  Call::Fix(command.op, fixed, fixed_policy);
  uint64_t words[2][sizeof command / sizeof(uint64_t)];
  memcpy(words[0], &command, sizeof command);
  memcpy(words[1], &fixed, sizeof command);
  bool same = fixed_policy == policy;
  EXPERTD_UNROLL
  for (size_t i = 0; i < sizeof command / sizeof(uint64_t); ++i) same &= words[0][i] == words[1][i];
  return same;
}

}  // namespace expertd::gpu
