#pragma once

#include "kernels/host/backend.h"

namespace expertd::cpu {

std::unique_ptr<Backend> OpenBackend();

}  // namespace expertd::cpu
