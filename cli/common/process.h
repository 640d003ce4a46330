#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace expertd::cli {

/// Forks a child that runs `body` and exits with its result. The child is out of the terminal's
/// reach, since a process must not die with a kernel running; it gets SIGTERM if the parent dies.
/// The caller has one thread.
absl::StatusOr<pid_t> Fork(absl::FunctionRef<int()> body);

/// The expertd beside this program, else its bare name, for PATH.
std::string DaemonProgram();

/// Runs a program to its end without $EXPERTD_SOCKET, and returns its standard output. If it fails,
/// the error holds its standard error. The caller may have threads.
absl::StatusOr<std::string> RunProgram(const std::vector<std::string>& command);

/// Says how a child ended, as in "exited with status 2".
std::string DescribeExit(int wait_status);

}  // namespace expertd::cli
