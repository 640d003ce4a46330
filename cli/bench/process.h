#pragma once

#include <sys/types.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace expertd::cli {

/// Forks a child that runs `body` and exits with its result. The child is out of the terminal's
/// reach, since a process must not die with a kernel running; it gets SIGTERM if the parent dies.
/// The caller has one thread.
absl::StatusOr<pid_t> Fork(absl::FunctionRef<int()> body);

/// Says how a child ended, as in "exited with status 2".
std::string DescribeExit(int wait_status);

}  // namespace expertd::cli
