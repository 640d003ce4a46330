#pragma once

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// The engine process's main function: serves one rank until the supervisor closes `socket` or no
/// successor comes. Errors already sent to the supervisor are not returned.
absl::Status RunEngine(Fd socket);

}  // namespace expertd
