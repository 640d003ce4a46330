#pragma once

#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/protocol/signals.h"

namespace expertd::client {

inline bool NamesSignals(const expertd_combine_args& args) {
  return args.signals != nullptr || (args.signal_rows | args.signal_value | args.signal_sms) != 0;
}

/// Checks the signals of a combine that names any, and fills in their defaults. `sms` is the
/// operation's SM count, and `max_sms` the device's. A receive half gets null `words`.
absl::StatusOr<RowSignals> ReadSignals(const expertd_combine_args& args, int ranks, int sms,
                                       int max_sms);

/// Whether Backend::RunSignalled() can run the send half of a checked combine.
bool CanSendAsSignalled(const View& view, const Command& command);

}  // namespace expertd::client
