#pragma once

#include "kernels/host/tally.h"

namespace expertd::cpu {

void Tally(const TallyJob& job);

}  // namespace expertd::cpu
