// Calls of the library that Python's signal handlers can end.
//
// Python runs a handler only in the main thread, and only while that holds the GIL. So the main
// thread hands each call that may wait to a helper thread, and runs handlers meanwhile. A handler
// therefore never finds its own thread inside the library, and may call anything.
#pragma once

#include <chrono>
#include <functional>

#include "expertd/expertd.h"

namespace expertd::binding {

/// How often a wait looks for signals.
constexpr std::chrono::milliseconds kSignalCheck(20);

using LibraryCall = std::function<expertd_code()>;

/// What becomes of a call whose caller has been interrupted.
enum class Unfinished {
  /// The caller waits for its end, since it may write to the caller's memory.
  kAwaited,
  /// It ends by itself, for a call that waits for work which this rank cannot cancel.
  kLeft,
};

/// Runs `call` without the GIL, and throws its Failure. If a handler raises meanwhile, this calls
/// `stop`, which must make an awaited call end soon, and throws that exception as Raised.
void RunInterruptibly(LibraryCall call, const std::function<void()>& stop, Unfinished unfinished);

}  // namespace expertd::binding
