// The parent process that --init puts above the supervisor, and the supervisor's calls to it.
#pragma once

#include <string>

#include "base/status.h"
#include "daemon/common/setting_files.h"

namespace expertd {

/// Runs this program as the supervisor, with the same arguments, and restarts it. After a handover
/// the next supervisor uses the installed program and settings files; after a crash, those that
/// last ran. If one choice does not start, the other is tried. Also reaps orphaned engines and
/// forwards signals. Returns the last supervisor's exit status.
absl::StatusOr<int> RunInit(char** argv);

/// Whether this process is a supervisor that RunInit() has started.
bool IsUnderInit();

/// The program's installed path. After an upgrade, the file there is not the running binary.
std::string InstalledProgram();

/// Fills `files` with the last supervisor's settings files, if the init has passed them on.
absl::Status RecallFiles(SettingFiles& files);
/// Why a reload's new supervisor did not start, if this one is the fallback. Otherwise empty.
std::string InheritedReloadError();
/// Tells the init, if there is one, that this supervisor has started with `files`.
void ReportStart(const SettingFiles& files);

}  // namespace expertd
