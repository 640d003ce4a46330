// The kernels of the transport `gin`.
#pragma once

#include "kernels/cuda/kernels.h"

namespace expertd::gpu {

/// The persistent kernel of each protocol. They take a View, a Service and a GinPort.
Kernel GinKernel();
Kernel LowLatencyGinKernel(int ranks);
/// Takes a GinPort and its number of links, as an int. It runs as one block, and never waits.
Kernel GinSurveyKernel();
/// The same, and then a GinGreeting and the bool of its Step(). It never waits either.
Kernel GinGreetingKernel();

}  // namespace expertd::gpu
