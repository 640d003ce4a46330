#pragma once

#include <variant>

#include "daemon/common/settings.h"

namespace expertd {

/// The settings, or the status to exit with once help, the version or an error has been printed.
/// Files that are cached in `files` are not read again.
std::variant<Settings, int> ParseFlags(int argc, char** argv, SettingFiles files = {});

}  // namespace expertd
