#include "client/signals.h"

#include <algorithm>

#include "client/arguments.h"
#include "client/commands.h"
#include "kernels/abi/geometry.h"

namespace expertd::client {
namespace {

absl::Status CheckSignals(const expertd_combine_args& args, int max_sms) {
  if (args.signals == nullptr) {
    return absl::InvalidArgumentError(
        "`signals` is NULL, but `signal_rows`, `signal_value` or `signal_sms` is given");
  }
  if (ToShape(args.shape).layout != Layout::kExpert) {
    return absl::InvalidArgumentError("`signals` are given, and only the expert layout takes them");
  }
  if (reinterpret_cast<uintptr_t>(args.signals) % alignof(int32_t) != 0) {
    return absl::InvalidArgumentError("`signals` is not aligned to 4 bytes");
  }
  EXPERTD_RETURN_IF_ERROR(CheckRange("signal_rows", args.signal_rows, 0, INT32_MAX));
  EXPERTD_RETURN_IF_ERROR(CheckRange("signal_value", args.signal_value, 1, INT32_MAX));
  // With all SMs, the combine could keep the kernel that raises its signals from running.
  return CheckRange("signal_sms", args.signal_sms, 0, Max(max_sms - 1, 1));
}

}  // namespace

absl::StatusOr<RowSignals> ReadSignals(const expertd_combine_args& args, int ranks, int sms,
                                       int max_sms) {
  EXPERTD_RETURN_IF_ERROR(CheckSignals(args, max_sms));
  if (ReadEnum<Phase>(args.launch.phase) == Phase::kReceive) return RowSignals{};
  // The command's own checks refuse a `max_tokens` that is out of range.
  const int capacity = ranks * std::clamp(args.shape.max_tokens, 1, kMaxTokens);
  const int rows = args.signal_rows == 0 ? capacity : Min(args.signal_rows, capacity);
  return RowSignals{.words = args.signals,
                    .of_expert = CeilDiv(capacity, rows),
                    .rows = rows,
                    .value = args.signal_value,
                    .sms = args.signal_sms != 0 ? args.signal_sms : Min(sms, CeilDiv(max_sms, 4))};
}

bool CanSendAsSignalled(const View& view, const Command& command) {
  const Geometry geometry = Geometry::For(view, command);
  return geometry.low_latency && geometry.unsummed_fits && !view.layout.relayed();
}

}  // namespace expertd::client
