// The GPU's form of the row movers. kernels/protocol/block.h says what each does.
//
// Each warp has a stage in shared memory. Rows come into it by bulk asynchronous copy, and leave
// the same way, one store for each destination. The warps of a block overlap one another, so no
// warp needs a pipeline of its own, and no register holds a row in flight.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/protocol/block.h"
#include "kernels/protocol/fp8_scale.h"

namespace expertd::gpu {

constexpr int kLanesOfWarp = 32;
constexpr uint32_t kAllLanes = 0xffffffff;
constexpr int kStageBytes = 11 * 1024;

class RowMovers {
 public:
  __device__ RowMovers(std::byte* stage, uint64_t* barrier)
      : stage_(stage), barrier_(ptx::SharedAddress(barrier)) {
    if (lane() == 0) ptx::InitBarrier(barrier_);
    ptx::FenceProxyShared();
  }

  __device__ static int lane() { return threadIdx.x % kLanesOfWarp; }

  template <class Prepare>
  __device__ __forceinline__ void CopyRow(WarpState& warp, int count, const std::byte* from,
                                          int bytes, Prepare prepare) {
    const bool bulk = ((reinterpret_cast<uint64_t>(from) | bytes) & 15) == 0;
    // Two even pieces overlap better than a full one and a scrap.
    const int most =
        bytes > kStageBytes && bytes <= 2 * kStageBytes ? AlignUp(bytes / 2, 128) : kStageBytes;
#pragma unroll 1
    for (int done = 0; done < bytes; done += most) {
      const int piece = Min(most, bytes - done);
      FreeStage();
      if (bulk) {
        Load(from + done, piece);
      } else {
        CopyWords(stage_, from + done, piece);
      }
      if (done == 0) prepare();
      if (bulk) {
        AwaitLoads();
      } else {
        ptx::FenceProxyShared();
      }
      __syncwarp();
      StoreToAll(warp, count, done, stage_, piece);
    }
  }

  template <class Prepare>
  __device__ __forceinline__ void CastRow(WarpState& warp, int count, const std::byte* from,
                                          int values, bool pow2, int64_t scales_offset,
                                          Prepare prepare) {
    constexpr int kMostValues = 3584;
    static_assert(kMostValues % 512 == 0 && 3 * kMostValues + 128 <= kStageBytes);
    std::byte* cast = stage_ + 2 * kMostValues;
    float* scales = reinterpret_cast<float*>(stage_ + 3 * kMostValues);
#pragma unroll 1
    for (int done = 0; done < values; done += kMostValues) {
      const int piece = Min(kMostValues, values - done);
      FreeStage();
      Load(from + 2 * done, 2 * piece);
      if (done == 0) prepare();
      AwaitLoads();
#pragma unroll 1
      for (int first = 0; first < piece; first += 16 * kLanesOfWarp) {
        CastSixteen(first + 16 * lane(), piece, pow2, cast, scales);
      }
      ptx::FenceProxyShared();
      __syncwarp();
      // Slots pad their rows, so the last piece may be rounded up.
      const uint32_t places = StoreToAll(warp, count, done, cast, AlignUp(piece, 16));
      if (lane() >= CeilDiv(piece, kScaleBlock)) continue;
#pragma unroll 1
      for (uint32_t rest = places; rest != 0; rest &= rest - 1) {
        std::byte* row = warp.terms[LowestBit(rest)].row;
        reinterpret_cast<float*>(row + scales_offset)[done / kScaleBlock + lane()] = scales[lane()];
      }
    }
  }

  __device__ __forceinline__ void GatherRows(WarpState& warp, int count, int bytes, std::byte* to,
                                             uint64_t stride) {
    const int most = PieceBytes(count);
#pragma unroll 1
    for (int done = 0; done < bytes; done += most) {
      const int piece = Min(most, bytes - done);
      LoadTerms(warp, count, done, piece);
      if (lane() < count) {
        ptx::BulkStore(to + lane() * stride + done, ptx::SharedAddress(stage_ + lane() * piece),
                       piece);
      }
      ptx::CommitBulkStores();
    }
  }

  __device__ __forceinline__ void SumRows(WarpState& warp, int count, int values, std::byte* to) {
    const int most = PieceBytes(Max(count, 1));
#pragma unroll 1
    for (int done = 0; done < 2 * values; done += most) {
      const int piece = Min(most, 2 * values - done);
      LoadTerms(warp, count, done, piece);
#pragma unroll 1
      for (int at = 16 * lane(); at < piece; at += 2 * 16 * kLanesOfWarp) {
        SumTwoVectors(warp, count, piece, at, to + done);
      }
    }
  }

  __device__ __forceinline__ static void DrainRows() {
    ptx::AwaitBulkStores();
    ptx::FenceProxyGlobal();
  }
  __device__ __forceinline__ static void FenceRows() {
    ptx::FenceProxyGlobal();
    ptx::FenceProxyShared();
  }

 private:
  /// The most of each of `count` rows that the stage holds, in whole steps of a warp if possible.
  __device__ __forceinline__ static int PieceBytes(uint32_t count) {
    const auto bytes = static_cast<int>(__fdividef(kStageBytes, static_cast<float>(count)));
    return (bytes + 1) & (bytes >= 1023 ? ~1023 : ~15);
  }

  __device__ __forceinline__ static void FreeStage() {
    ptx::AwaitBulkStoreReads();
    __syncwarp();
  }

  __device__ __forceinline__ void Load(const std::byte* from, int bytes) {
    if (lane() != 0) return;
    ptx::ArriveExpecting(barrier_, bytes);
    ptx::BulkLoad(ptx::SharedAddress(stage_), from, bytes, barrier_);
  }

  __device__ __forceinline__ void AwaitLoads() {
    ptx::AwaitBarrier(barrier_, parity_);
    parity_ ^= 1;
  }

  /// Loads a piece of each term, side by side.
  __device__ __forceinline__ void LoadTerms(const WarpState& warp, int count, int offset,
                                            int piece) {
    FreeStage();
    if (lane() == 0) ptx::ArriveExpecting(barrier_, count * piece);
    __syncwarp();
#pragma unroll 1
    for (int i = lane(); i < count; i += kLanesOfWarp) {
      ptx::BulkLoad(ptx::SharedAddress(stage_ + i * piece), warp.terms[i].row + offset, piece,
                    barrier_);
    }
    AwaitLoads();
  }

  /// For FP8 rows whose length is an odd multiple of 8, which bulk copies cannot address.
  __device__ __forceinline__ static void CopyWords(std::byte* to, const std::byte* from,
                                                   int bytes) {
#pragma unroll 1
    for (int i = lane(); i < bytes / 8; i += kLanesOfWarp) {
      reinterpret_cast<uint2*>(to)[i] = reinterpret_cast<const uint2*>(from)[i];
    }
  }

  /// Returns a bit for each term that has a row.
  __device__ __forceinline__ static uint32_t StoreToAll(const WarpState& warp, int count,
                                                        int offset, const std::byte* from,
                                                        int bytes) {
    std::byte* row = lane() < count ? warp.terms[lane()].row : nullptr;
    const bool odd = row != nullptr && ((reinterpret_cast<uint64_t>(row) | bytes) & 15) != 0;
    if (row != nullptr && !odd) ptx::BulkStore(row + offset, ptx::SharedAddress(from), bytes);
    ptx::CommitBulkStores();
#pragma unroll 1
    for (uint32_t rest = __ballot_sync(kAllLanes, odd); rest != 0; rest &= rest - 1) {
      CopyWords(warp.terms[__ffs(rest) - 1].row + offset, from, bytes);
    }
    return __ballot_sync(kAllLanes, row != nullptr);
  }

  /// Casts the staged values from `first` on. Eight neighbouring lanes share a block, and a scale.
  __device__ __forceinline__ void CastSixteen(int first, int values, bool pow2, std::byte* cast,
                                              float* scales) const {
    const uint4* from = reinterpret_cast<const uint4*>(stage_) + first / 8;
    const uint4 low = first < values ? from[0] : uint4{};
    const uint4 high = first + 8 < values ? from[1] : uint4{};
    const uint32_t pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
    largest = Max(largest >> 16, largest & 0xffff);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    const Fp8Scale scale = Fp8Scale::For(largest, pow2);
    const auto two = [&](uint32_t pair) {
      return ptx::PackFp8(ptx::LowBf16(pair) * scale.factor, ptx::HighBf16(pair) * scale.factor);
    };
    const auto four = [&](int i) { return two(pairs[i]) | two(pairs[i + 1]) << 16; };
    *reinterpret_cast<uint4*>(cast + first) = {four(0), four(2), four(4), four(6)};
    if (lane() % 8 == 0) scales[first / kScaleBlock] = scale.scale;
  }

  /// Sums the staged terms' 16 bytes at `at`, and those one step of the warp further on.
  __device__ __forceinline__ void SumTwoVectors(const WarpState& warp, int count, int piece, int at,
                                                std::byte* to) const {
    const int next = at + 16 * kLanesOfWarp < piece ? at + 16 * kLanesOfWarp : at;
    float total[16] = {};
    float part[16] = {};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const float weight = warp.terms[i].weight;
      const Fold fold = warp.terms[i].fold;
      const uint4 a = *reinterpret_cast<const uint4*>(stage_ + i * piece + at);
      const uint4 b = *reinterpret_cast<const uint4*>(stage_ + i * piece + next);
      uint32_t pairs[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      if (fold != Fold::kAdd) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          part[2 * j] = fmaf(weight, ptx::LowBf16(pairs[j]), part[2 * j]);
          part[2 * j + 1] = fmaf(weight, ptx::HighBf16(pairs[j]), part[2 * j + 1]);
        }
        if (fold == Fold::kOpen) continue;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          pairs[j] = ptx::PackBf16(part[2 * j], part[2 * j + 1]);
          part[2 * j] = part[2 * j + 1] = 0.0F;
        }
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        total[2 * j] += ptx::LowBf16(pairs[j]);
        total[2 * j + 1] += ptx::HighBf16(pairs[j]);
      }
    }
    const auto pair = [&](int j) { return ptx::PackBf16(total[2 * j], total[2 * j + 1]); };
    *reinterpret_cast<uint4*>(to + at) = {pair(0), pair(1), pair(2), pair(3)};
    if (next != at) *reinterpret_cast<uint4*>(to + next) = {pair(4), pair(5), pair(6), pair(7)};
  }

  std::byte* const stage_;
  const uint32_t barrier_;
  uint32_t parity_ = 0;
};

}  // namespace expertd::gpu
