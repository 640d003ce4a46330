// The process that --init puts above the supervisor, and what the supervisor has to do with it.
#pragma once

#include <string>

#include "base/status.h"
#include "daemon/common/setting_files.h"

namespace expertd {

/// Runs the program again with the same arguments, as the supervisor. One that hands over is
/// followed by the program and the files that are now installed. One that is killed is followed by
/// the program and the files that it has run with. If either does not start, the other is tried.
/// It reaps the engines that they leave, and passes signals on. Returns the status with which the
/// last one has exited.
absl::StatusOr<int> RunInit(char** argv);

/// Whether this process is a supervisor that RunInit() has started.
bool IsUnderInit();

/// Where the program is installed. The file that lies there may no longer be the one that runs.
std::string InstalledProgram();

/// Fills `files` if the init wants this supervisor to start as the last one did.
absl::Status RecallFiles(SettingFiles& files);
/// Not empty if this supervisor stands in for the successor of a reload, which has not started.
std::string InheritedReloadError();
/// Tells the init, if there is one, that this supervisor has started with `files`.
void ReportStart(const SettingFiles& files);

}  // namespace expertd
