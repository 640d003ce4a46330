// Which buffers of a command may share memory. The public header states the rule.
#pragma once

#include <optional>

#include "base/status.h"
#include "kernels/abi/window.h"

namespace expertd {

/// Whether only the send half reads the buffer.
bool IsOnlySent(const Command& command, Buffer buffer);

// These take a command that has passed CheckCommand(), and whose buffers are addresses.

/// Refuses the overlaps that no way of running the command allows.
absl::Status CheckOverlaps(const View& view, const Command& command);

/// CheckOverlaps() for buffers that a kernel uses without staging. It also sets `in_place`, and
/// refuses a dispatch that would overwrite rows which it has yet to send.
absl::Status SettleOverlaps(const View& view, Command& command);

/// The fused call for one half of a split one, if it takes the low-latency protocol and none of its
/// outputs overlaps an input. It needs no SettleOverlaps().
std::optional<Command> WholeOf(const View& view, Command half);

}  // namespace expertd
