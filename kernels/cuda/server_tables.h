#pragma once

#include "kernels/protocol/admit.h"

namespace expertd::gpu {

/// What a rank's persistent kernels keep in GPU memory that no worker maps.
struct ServerTables {
  Admissions kept[kLanes * kProtocols];
  Region regions[kMaxRegions];
};

/// The symbol of the process's one ServerTables, for cudaGetSymbolAddress(). An engine has one
/// Server at a time, and an allocation would take a whole page of 2 MiB.
const void* ServerTablesSymbol();

}  // namespace expertd::gpu
