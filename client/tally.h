#pragma once

#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/host/tally.h"

namespace expertd::client {

/// Checks the arguments. It makes no allocation unless it refuses.
absl::StatusOr<TallyJob> MakeTallyJob(const expertd_tally_args& args, int ranks);

}  // namespace expertd::client
