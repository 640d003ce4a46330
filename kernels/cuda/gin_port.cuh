// The GIN port on real NCCL. It uses only the public device API, and none of NCCL's waits, which
// have no time limit. Host code may include this, to fill in a port and pass it to a kernel.
#pragma once

#include <nccl_device.h>

#include "kernels/net/gin_port.h"

namespace expertd {

struct NcclNet {
  ncclDevComm comm;
  ncclWindow_t window;

#ifdef __CUDACC__
  // NCCL inlines every backend's code into each call, so __noinline__ keeps it to one copy.
  __device__ __noinline__ void Put(int context, int member, ncclGinCounter_t counter, uint64_t to,
                                   uint64_t from, uint64_t bytes) const {
    ncclGin(comm, context)
        .put(ncclTeamWorld(comm), member, window, to, window, from, bytes, ncclGin_None{},
             ncclGin_CounterInc{counter});
  }

  /// A bare signal is an empty put too, as ncclGin::signal takes no counter.
  __device__ __noinline__ void PutAndSignal(int context, int member, ncclGinCounter_t counter,
                                            uint64_t to, uint64_t from, uint64_t bytes,
                                            ncclGinSignal_t signal, uint64_t rise) const {
    ncclGin(comm, context)
        .put(ncclTeamWorld(comm), member, window, to, window, from, bytes,
             ncclGin_SignalAdd{signal, rise}, ncclGin_CounterInc{counter});
  }

  __device__ uint64_t ReadSignal(int context, ncclGinSignal_t signal) const {
    return ncclGin(comm, context).readSignal(signal);
  }

  __device__ uint64_t ReadCounter(int context, ncclGinCounter_t counter) const {
    return ncclGin(comm, context).readCounter(counter, GinCredits::kCounterBits);
  }
#endif
};

using GinPort = GinPortOver<NcclNet>;

}  // namespace expertd
