#pragma once

#include "cli/doctor/doctor.h"
#include "cli/doctor/finding.h"

namespace expertd::cli {

/// Forms a group with the doctors of the other hosts, which proves every link, and then measures it
/// against the bare provider. `gpus` is 0 for the CPU backend. Without a secret in the options, it
/// goes through the daemon at `socket`.
Findings CheckLinks(const DoctorOptions& options, int gpus, const std::string& socket);

}  // namespace expertd::cli
