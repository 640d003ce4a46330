#pragma once

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The life of an engine process: serves one rank until the supervisor's side of `socket` closes.
/// Errors that the supervisor has been told of are not returned.
absl::Status RunEngine(Fd socket);

}  // namespace expertd
