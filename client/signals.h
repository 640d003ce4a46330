#pragma once

#include "expertd/expertd.h"
#include "kernels/host/backend.h"
#include "kernels/protocol/signals.h"

namespace expertd::client {

/// Checks the signals of a combine and fills in their defaults. `sms` is the operation's SM count,
/// and `max_sms` the device's. A call without signals, and a receive half, get null `words`.
absl::StatusOr<RowSignals> ReadSignals(const expertd_combine_args& args, int ranks, int sms,
                                       int max_sms);

/// Whether SendAsSignalled() takes a checked combine.
bool CanSendAsSignalled(const View& view, const Command& command);

/// Runs a combine's send half on the caller's stream, and for a fused call then its receive half,
/// on `sms` SMs.
absl::Status SendAsSignalled(Backend& backend, const View& view, Command command,
                             const RowSignals& signals, int sms, Stream stream);

}  // namespace expertd::client
