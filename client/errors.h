// Carries an absl::Status across the C interface.
#pragma once

#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/abi/fault.h"

namespace expertd::client {

/// Marks `status` as the failure of an accepted operation, so that Report() can say of which.
/// `own_rank` is the rank whose board held it.
absl::Status WithFailure(absl::Status status, const Failure& failure, int own_rank);

/// Returns the code of `status`. A failure also becomes the calling thread's last error.
expertd_code Report(const absl::Status& status);

const expertd_error& LastError();

}  // namespace expertd::client
