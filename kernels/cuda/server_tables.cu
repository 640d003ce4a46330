#include "kernels/cuda/server_tables.h"

namespace expertd::gpu {
namespace {

__device__ Unit tables[CeilDiv(sizeof(ServerTables), sizeof(Unit))];

}  // namespace

const void* ServerTablesSymbol() { return tables; }

}  // namespace expertd::gpu
