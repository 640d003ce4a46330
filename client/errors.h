// Carries an absl::Status across the C interface.
#pragma once

#include "base/status.h"
#include "expertd/expertd.h"
#include "kernels/abi/fault.h"

namespace expertd::client {

/// Attaches `failure` to `status`, so that Report() can name the operation that failed. `own_rank`
/// is the rank whose board held the failure.
absl::Status WithFailure(absl::Status status, const Failure& failure, int own_rank);

/// Makes `failure` the calling thread's last error, and returns its code.
expertd_code ReportFailure(const absl::Status& failure);
inline expertd_code Report(const absl::Status& status) {
  return status.ok() ? EXPERTD_OK : ReportFailure(status);
}

const expertd_error& LastError();

}  // namespace expertd::client
