// Turns the public header's arguments into commands whose buffers are addresses. Nothing is checked
// here: that is CheckCommand()'s job.
#pragma once

#include "expertd/expertd.h"
#include "kernels/abi/command.h"

namespace expertd::client {

Shape ToShape(const expertd_shape& shape);

/// For an operation that has neither shape nor buffers.
Command BareCommand(Op op, const expertd_launch& launch);
Command DispatchCommand(const expertd_dispatch_args& args);
Command CountCommand(const expertd_dispatch_args& args);
Command CombineCommand(const expertd_combine_args& args);
Command SendCommand(const expertd_pipe_args& args);
Command ReceiveCommand(const expertd_pipe_args& args);

}  // namespace expertd::client
