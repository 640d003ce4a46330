#pragma once

#include <string>

#include "cli/bench/options.h"
#include "cli/bench/team.h"

namespace expertd::cli {

/// A worker process's whole life: join, measure, leave. Rank 0 prints the reports. A failure goes
/// to the team.
void RunWorker(const Plan& plan, const Team& team, const std::string& group, int rank);

}  // namespace expertd::cli
