#pragma once

#include "kernels/staging/plan.h"

namespace expertd::cpu {

/// Runs one block's part of a plan, for a grid of `blocks`.
void Stage(const StagePlan& plan, int block = 0, int blocks = 1);

}  // namespace expertd::cpu
