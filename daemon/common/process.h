// What can be known of another process.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/fd.h"

namespace expertd {

/// A pidfd, which is not valid if there is no such process.
Fd OpenProcess(pid_t pid);
/// Sends SIGKILL through a pidfd.
void KillProcess(const Fd& process);
bool HasEnded(const Fd& process);
/// Whether a signal or a debugger has stopped the process.
bool IsStopped(pid_t pid);
/// Describes a status from waitpid(), as in "was killed by signal 9".
std::string DescribeExit(int status);

}  // namespace expertd
