// A call in two halves: it sends, and gives Python the function that receives.
#pragma once

#include "python/binding/call.h"

namespace expertd::binding {

/// Queues the send half, and returns the function for the other. Until that has run, the lane keeps
/// `tensors`. With `may_start` the call has no output or bias of the caller's, so a group with
/// `hooks` lets the engine finish it before that half.
template <class Args>
Object Split(const Call& call, Args& args, std::initializer_list<Arg> tensors, bool may_start);

}  // namespace expertd::binding
