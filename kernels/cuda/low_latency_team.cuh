// The GPU's team for the low-latency protocol. kernels/low_latency/context.h says what it offers.
#pragma once

#include "kernels/cuda/threads.cuh"
#include "kernels/cuda/values.cuh"
#include "kernels/low_latency/context.h"
#include "kernels/protocol/fp8_scale.h"

namespace expertd::gpu {

constexpr int kLowLatencyThreads = kLowLatencyWarps * kWarpSize;

struct LowLatencyTeam : ThreadsOf<kLowLatencyWarps> {
  /// About 100 microseconds.
  static constexpr int kQuickPolls = 256;

  /// The shuffle tells the compiler that the result is warp-uniform, so branches do not diverge.
  __device__ static int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }
  __device__ static low_latency::Shared& low_latency_memory() {
    extern __shared__ low_latency::Shared low_latency_shared[];
    return *low_latency_shared;
  }

  /// Warp lane k holds the value of the id k.
  template <class T>
  struct PerId {
    T own;

    __device__ T& operator[](int) { return own; }
    __device__ const T& operator[](int) const { return own; }
    __device__ T Of(int k) const { return __shfl_sync(kAllLanes, own, k); }
  };

  template <class Visit>
  __device__ __forceinline__ static void ForIds(int topk, Visit visit) {
    if (lane_id() < topk) visit(lane_id());
  }
  template <class Test>
  __device__ __forceinline__ static bool AllIds(int topk, Test test) {
    return __all_sync(kAllLanes, lane_id() >= topk || test(lane_id())) != 0;
  }
  __device__ static bool OwnsId(int) { return true; }
  __device__ static PerId<uint32_t> IdsAlike(int topk, PerId<int> ids) {
    return {__match_any_sync(kAllLanes, ids.own) & kAllLanes >> (kWarpSize - topk)};
  }

  __device__ static void Put(Unit& to, Unit unit) { StoreUnit(to, unit); }
  __device__ static Unit Get(const Unit& from) { return LoadUnit(from); }
  __device__ static void FenceUnits() { ptx::FenceSystem(); }
  __device__ static void DrainRows() {}

  __device__ static Unit Load(const std::byte* from) { return AsUnit(ptx::Load(from)); }
  __device__ static Unit LoadOnceIf(bool wanted, const std::byte* from) {
    return AsUnit(ptx::LoadOnceIf(wanted, from));
  }
  __device__ static void PrefetchOnce(const std::byte* from, int bytes) {
    ptx::BulkPrefetchOnce(from, bytes);
  }
  __device__ static void Store(std::byte* to, Unit unit) { ptx::Store(to, AsVector(unit)); }

  __device__ static void ZeroRow(std::byte* to, int bytes, bool) {
#pragma unroll 1
    for (int i = lane_id(); i < bytes / 8; i += kWarpSize) reinterpret_cast<uint2*>(to)[i] = {};
  }

  struct Sixteen {
    uint4 low;
    uint4 high;
  };

  __device__ __forceinline__ static Sixteen LoadToCast(const std::byte* row, int unit, int values) {
    return {16 * unit < values ? ptx::Load(row + 32 * unit) : uint4{},
            16 * unit + 8 < values ? ptx::Load(row + 32 * unit + 16) : uint4{}};
  }

  /// Eight neighbouring lanes share a scale.
  __device__ __forceinline__ static low_latency::Cast CastUnit(const Sixteen& loaded, bool pow2) {
    constexpr int kLanesOfScale = kScaleBlock / sizeof(Unit);
    const auto [low, high] = loaded;
    uint32_t largest = LargestOf(LargestOf(0, low), high);
    largest = Max(largest >> 16, largest & 0xffff);
#pragma unroll
    for (int distance = 1; distance < kLanesOfScale; distance *= 2) {
      largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    const Fp8Scale scale = Fp8Scale::For(largest, pow2);
    const uint2 first = ToFp8(low, scale.factor);
    const uint2 second = ToFp8(high, scale.factor);
    low_latency::Cast cast{{{first.x, first.y, second.x, second.y}},
                           {{__float_as_uint(scale.scale)}}};
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      cast.scales.words[i] = __shfl_sync(kAllLanes, cast.scales.words[0], i * kLanesOfScale);
    }
    return cast;
  }

  struct Eight {
    gpu::Eight sums;

    __device__ void Add(float weight, Unit values) { sums.Add(weight, AsVector(values)); }
    __device__ Unit Rounded() const { return AsUnit(sums.Rounded()); }
  };

 private:
  __device__ static Unit AsUnit(uint4 v) { return {{v.x, v.y, v.z, v.w}}; }
  __device__ static uint4 AsVector(Unit u) {
    return {u.words[0], u.words[1], u.words[2], u.words[3]};
  }
};

}  // namespace expertd::gpu
