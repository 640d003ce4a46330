// The GPU's form of the row movers. kernels/protocol/block.h says what each does.
//
// Each warp has a staging buffer in shared memory, its stage. Rows enter the stage by TMA and leave
// by TMA, with one store for each destination. A stage holds one long row or several short ones,
// and a block's warps overlap one another, so no register holds a row in flight.
#pragma once

#include "kernels/cuda/threads.cuh"
#include "kernels/cuda/values.cuh"
#include "kernels/protocol/fp8_scale.h"
#include "kernels/protocol/nvfp4.h"

namespace expertd::gpu {

/// What a warp takes at once, 16 bytes in each lane.
constexpr int kStepBytes = 16 * kWarpSize;
/// Lanes that cast one block of scales together.
constexpr int kLanesOfBlock = 4;
constexpr int kStageBytes = 11 * 1024;

class RowMovers {
 public:
  __device__ RowMovers(std::byte* stage, uint64_t* barrier)
      : stage_(stage), barrier_(ptx::SharedAddress(barrier)) {
    if (lane_id() == 0) ptx::InitBarrier(barrier_);
    ptx::FenceProxyShared();
  }

  /// A chunk costs a warp a few microseconds, in which it moves nothing.
  static constexpr int kChunkBytesOfWarp = 14 << 10;

  __device__ static int lane_id() { return threadIdx.x % kWarpSize; }

  template <class Prepare>
  __device__ __forceinline__ void CopyRow(WarpState& warp, int count, const std::byte* from,
                                          int bytes, Prepare prepare, bool fetched = false) {
    const bool bulk = ((reinterpret_cast<uint64_t>(from) | bytes) & 15) == 0;
    // Two equal pieces overlap better than a full stage and a small remainder.
    const int most =
        bytes > kStageBytes && bytes <= 2 * kStageBytes ? AlignUp(bytes / 2, 128) : kStageBytes;
#pragma unroll 1
    for (int done = 0; done < bytes; done += most) {
      const int piece = Min(most, bytes - done);
      if (!fetched) {
        FreeStage();
        bulk ? Load(from + done, piece) : CopyWords(stage_, from + done, piece);
      }
      if (done == 0) prepare();
      if (!fetched) bulk ? AwaitLoads() : ptx::FenceProxyShared();
      __syncwarp();
      StoreToAll(warp, count, done, fetched ? from : stage_, piece);
    }
  }

  __device__ __forceinline__ static int RowsAtOnce(int bytes, int words) {
    return SmallQuotient(kStageBytes, PlaceBytes(bytes, words));
  }

  __device__ __forceinline__ void FetchRow(int place, const SourceRow& from, int bytes, int words) {
    if (place == 0) FreeStage();
    const uint32_t to = ptx::SharedAddress(stage_) + place * PlaceBytes(bytes, words);
    if (lane_id() == 0) {
      ptx::Expect(barrier_, bytes);
      ptx::BulkLoad(to, from.row, bytes, barrier_);
    }
#pragma unroll 1
    for (int word = lane_id(); word < words; word += kWarpSize) {
      ptx::LoadWordAsync(to + bytes + 4 * word,
                         from.scales + int64_t{word} * from.scale_word_stride);
    }
  }

  __device__ __forceinline__ void AwaitFetched() {
    if (lane_id() == 0) ptx::ArriveExpecting(barrier_, 0);
    ptx::AwaitWords();
    AwaitLoads();
    __syncwarp();
  }

  __device__ __forceinline__ SourceRow Fetched(int place, const SourceRow&, int bytes,
                                               int words) const {
    const std::byte* row = stage_ + place * PlaceBytes(bytes, words);
    return {row, reinterpret_cast<const uint32_t*>(row + bytes), 1};
  }

  template <class Prepare>
  __device__ __forceinline__ void CastRow(WarpState& warp, int count, const std::byte* from,
                                          int values, bool pow2, int64_t scales_offset,
                                          Prepare prepare) {
    constexpr int kMaxValues = 3584;
    static_assert(kMaxValues % kScaleBlock == 0 && 3 * kMaxValues + 128 <= kStageBytes);
    std::byte* cast = stage_ + 2 * kMaxValues;
    float* scales = reinterpret_cast<float*>(stage_ + 3 * kMaxValues);
#pragma unroll 1
    for (int done = 0; done < values; done += kMaxValues) {
      const int piece = Min(kMaxValues, values - done);
      FreeStage();
      Load(from + 2 * done, 2 * piece);
      if (done == 0) prepare();
      AwaitLoads();
#pragma unroll 1
      for (int block = 0; block * kScaleBlock < piece; block += kWarpSize / kLanesOfBlock) {
        CastBlock(block + lane_id() / kLanesOfBlock, piece, pow2, cast, scales);
      }
      ptx::FenceProxyShared();
      __syncwarp();
      // Slots pad their rows, so the last piece may be rounded up.
      const uint32_t places = StoreToAll(warp, count, done, cast, AlignUp(piece, 16));
      if (lane_id() >= CeilDiv(piece, kScaleBlock)) continue;
#pragma unroll 1
      for (uint32_t rest = places; rest != 0; rest &= rest - 1) {
        std::byte* row = warp.terms[LowestBit(rest)].row;
        reinterpret_cast<float*>(row + scales_offset)[done / kScaleBlock + lane_id()] =
            scales[lane_id()];
      }
    }
  }

  template <class Prepare>
  __device__ __forceinline__ void CastRowToFp4(WarpState& warp, int count, const std::byte* from,
                                               int values, float global, int64_t scales_offset,
                                               Prepare prepare) {
    constexpr int kMaxValues = 4096;
    auto* cast = reinterpret_cast<uint64_t*>(stage_ + 2 * kMaxValues);
    auto* scales = reinterpret_cast<uint8_t*>(cast + kMaxValues / kFp4Block);
    static_assert(2 * kMaxValues + kMaxValues / 2 + kMaxValues / kFp4Block <= kStageBytes);
#pragma unroll 1
    for (int done = 0; done < values; done += kMaxValues) {
      const int piece = Min(kMaxValues, values - done);
      const int words = CeilDiv(piece, kFp4WordValues);
      FreeStage();
      Load(from + 2 * done, 2 * piece);
      if (done == 0) prepare();
      AwaitLoads();
#pragma unroll 1
      for (int block = lane_id(); block < 4 * words; block += kWarpSize) {
        const Fp4Block result = block * kFp4Block < piece ? Fp4OfStaged(block, global) : Fp4Block{};
        cast[block] = result.values;
        scales[block] = result.scale;
      }
      ptx::FenceProxyShared();
      __syncwarp();
      const uint32_t places = StoreToAll(warp, count, done / 2, reinterpret_cast<std::byte*>(cast),
                                         AlignUp(piece / 2, 16));
#pragma unroll 1
      for (uint32_t rest = places; rest != 0; rest &= rest - 1) {
        auto* to = reinterpret_cast<uint32_t*>(warp.terms[LowestBit(rest)].row + scales_offset);
#pragma unroll 1
        for (int word = lane_id(); word < words; word += kWarpSize) {
          to[done / kFp4WordValues + word] = reinterpret_cast<uint32_t*>(scales)[word];
        }
      }
    }
  }

  __device__ __forceinline__ void ZeroRow(std::byte* to, int bytes, bool again) {
    if (!again) ClearStage();
    const bool bulk = ((reinterpret_cast<uint64_t>(to) | bytes) & 15) == 0;
#pragma unroll 1
    for (int done = 0; done < bytes; done += kStageBytes) {
      const int piece = Min(kStageBytes, bytes - done);
      if (!bulk) CopyWords(to + done, stage_, piece);
      if (bulk && lane_id() == 0) ptx::BulkStore(to + done, ptx::SharedAddress(stage_), piece);
    }
    ptx::CommitBulkStores();
  }

  __device__ __forceinline__ void GatherRows(WarpState& warp, int count, int bytes, std::byte* to,
                                             uint64_t stride) {
    const int most = PieceBytes(count);
#pragma unroll 1
    for (int done = 0; done < bytes; done += most) {
      const int piece = Min(most, bytes - done);
      LoadTerms(warp, count, done, piece);
      if (lane_id() < count) {
        ptx::BulkStore(to + lane_id() * stride + done,
                       ptx::SharedAddress(stage_ + lane_id() * piece), piece);
      }
      ptx::CommitBulkStores();
    }
  }

  __device__ __forceinline__ static int SumPiece(int terms) {
    return PieceBytes(Max(terms, 1)) / 2;
  }

  template <bool kNodes = false>
  __device__ __forceinline__ void SumRows(const WarpState& warp, int first, int values) {
    const Sum sum = warp.sum;
    const int piece = 2 * values;
    LoadTerms(warp, sum.terms, 2 * first, piece);
    ZeroLeftOut(warp, sum.terms, piece);
    std::byte* to = sum.to + 2 * first;
    if (sum.plain) {
#pragma unroll 1
      for (int at = 16 * lane_id(); at < piece; at += 2 * kStepBytes)
        SumPlain(warp, sum.terms, piece, at, to);
    } else {
#pragma unroll 1
      for (int at = 16 * lane_id(); at < piece; at += kStepBytes)
        SumParts<kNodes>(warp, sum.terms, piece, at, to);
    }
  }

  __device__ __forceinline__ static void PrefetchRow(const std::byte* row, int bytes) {
    ptx::BulkPrefetch(row, bytes);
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
  __device__ __forceinline__ static int PlaceBytes(int bytes, int words) {
    return (bytes + 4 * words + 127) & ~127;
  }

  /// The most of each of `count` rows that the stage holds, in whole steps of a warp if possible.
  __device__ __forceinline__ static int PieceBytes(int count) {
    const int bytes = SmallQuotient(kStageBytes, count);
    return bytes & (bytes >= 1024 ? ~1023 : bytes >= 512 ? ~511 : ~15);
  }

  __device__ __forceinline__ static void FreeStage() {
    ptx::AwaitBulkStoreReads();
    __syncwarp();
  }

  __device__ __forceinline__ void ClearStage() {
    FreeStage();
#if __CUDA_ARCH__ >= 1000
    if (lane_id() == 0) ptx::BulkZero(ptx::SharedAddress(stage_), kStageBytes);
#else
#pragma unroll 1
    for (int at = 16 * lane_id(); at < kStageBytes; at += kStepBytes) {
      *reinterpret_cast<uint4*>(stage_ + at) = {};
    }
#endif
    ptx::FenceProxyShared();
    __syncwarp();
  }

  __device__ __forceinline__ void Load(const std::byte* from, int bytes) {
    if (lane_id() != 0) return;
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
    if (lane_id() == 0) ptx::ArriveExpecting(barrier_, count * piece);
    __syncwarp();
#pragma unroll 1
    for (int i = lane_id(); i < count; i += kWarpSize) {
      ptx::BulkLoadOnce(ptx::SharedAddress(stage_ + i * piece), warp.terms[i].row + offset, piece,
                        barrier_);
    }
    AwaitLoads();
  }

  /// Zeroes the staged terms whose weight IsLeftOut(), so that the summing loops need no branch.
  __device__ __forceinline__ void ZeroLeftOut(const WarpState& warp, int count, int piece) {
    bool any = false;
#pragma unroll 1
    for (int i = lane_id(); i < count; i += kWarpSize) any |= IsLeftOut(warp.terms[i].weight);
    if (!EXPERTD_RARELY(__any_sync(kAllLanes, any))) return;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (!IsLeftOut(warp.terms[i].weight)) continue;
#pragma unroll 1
      for (int at = 16 * lane_id(); at < piece; at += kStepBytes) {
        *reinterpret_cast<uint4*>(stage_ + i * piece + at) = {};
      }
    }
    ptx::FenceProxyShared();
    __syncwarp();
  }

  /// For rows whose length is an odd multiple of 8, which TMA cannot copy.
  __device__ __forceinline__ static void CopyWords(std::byte* to, const std::byte* from,
                                                   int bytes) {
#pragma unroll 1
    for (int i = lane_id(); i < bytes / 8; i += kWarpSize) {
      reinterpret_cast<uint2*>(to)[i] = reinterpret_cast<const uint2*>(from)[i];
    }
  }

  /// Returns a bit for each term that has a row.
  __device__ __forceinline__ static uint32_t StoreToAll(const WarpState& warp, int count,
                                                        int offset, const std::byte* from,
                                                        int bytes) {
    std::byte* row = lane_id() < count ? warp.terms[lane_id()].row : nullptr;
    const bool odd = row != nullptr && ((reinterpret_cast<uint64_t>(row) | bytes) & 15) != 0;
    if (row != nullptr && !odd) ptx::BulkStore(row + offset, ptx::SharedAddress(from), bytes);
    ptx::CommitBulkStores();
#pragma unroll 1
    for (uint32_t rest = __ballot_sync(kAllLanes, odd); rest != 0; rest &= rest - 1) {
      CopyWords(warp.terms[__ffs(rest) - 1].row + offset, from, bytes);
    }
    return __ballot_sync(kAllLanes, row != nullptr);
  }

  /// Casts one block of the staged values, which four neighbouring lanes share.
  __device__ __forceinline__ void CastBlock(int block, int values, bool pow2, std::byte* cast,
                                            float* scales) const {
    constexpr int kVectors = kScaleBlock / 8 / kLanesOfBlock;
    const int first = block * kScaleBlock + lane_id() % kLanesOfBlock * 8;
    uint4 vectors[kVectors];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = first + i * 8 * kLanesOfBlock;
      vectors[i] = at < values ? Staged(2 * at) : uint4{};
      largest = LargestOf(largest, vectors[i]);
    }
    largest = Max(largest >> 16, largest & 0xffff);
#pragma unroll
    for (int distance = 1; distance < kLanesOfBlock; distance *= 2) {
      largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    if (block * kScaleBlock >= values) return;
    const Fp8Scale scale = Fp8Scale::For(largest, pow2);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      *reinterpret_cast<uint2*>(cast + first + i * 8 * kLanesOfBlock) =
          ToFp8(vectors[i], scale.factor);
    }
    scales[block] = scale.scale;
  }

  __device__ __forceinline__ uint4 Staged(int at) const {
    return *reinterpret_cast<const uint4*>(stage_ + at);
  }

  __device__ __forceinline__ Fp4Block Fp4OfStaged(int block, float global) const {
    const uint4 a = Staged(2 * kFp4Block * block);
    const uint4 b = Staged(2 * kFp4Block * block + sizeof a);
    const uint32_t pairs[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    return CastToFp4(pairs, global, [](float scale) { return ptx::PackFp8(scale, 0.0F); });
  }

  /// Adds up the staged terms' 16 bytes at `at`, and those one step further on, in one part.
  __device__ __forceinline__ void SumPlain(const WarpState& warp, int count, int piece, int at,
                                           std::byte* to) const {
    const int next = at + kStepBytes < piece ? at + kStepBytes : at;
    Eight first;
    Eight second;
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      first.Add(warp.terms[i].weight, Staged(i * piece + at));
      second.Add(warp.terms[i].weight, Staged(i * piece + next));
    }
    ptx::Store(to + at, first.Rounded());
    if (next != at) ptx::Store(to + next, second.Rounded());
  }

  template <bool kNodes>
  __device__ __forceinline__ void SumParts(const WarpState& warp, int count, int piece, int at,
                                           std::byte* to) const {
    Eight total;
    Eight node;
    Eight part;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      part.Add(warp.terms[i].weight, Staged(i * piece + at));
      if (warp.terms[i].fold == Fold::kOpen) continue;
      if (kNodes && warp.terms[i].fold > Fold::kClose) {
        node.Add(1.0F, part.Rounded());
        part = {};
        if (warp.terms[i].fold == Fold::kCloseInNode) continue;
        part = node;
        node = {};
      }
      total.Add(1.0F, part.Rounded());
      part = {};
    }
    ptx::Store(to + at, total.Rounded());
  }

  std::byte* const stage_;
  const uint32_t barrier_;
  uint32_t parity_ = 0;
};

}  // namespace expertd::gpu
