// A command: all that one rank says about one operation. The enumerations have the values of their
// twins in the public C header, which documents them.
#pragma once

#include <cstring>

#include "kernels/abi/limits.h"
#include "kernels/abi/portable.h"

namespace expertd {

enum class Op : int32_t { kPing = 1, kBarrier, kCount, kDispatch, kCombine, kSend, kReceive };
enum class Phase : int32_t { kBoth, kSend, kReceive };
enum class Layout : int32_t { kToken, kExpert, kExpanded };
enum class Format : int32_t { kBf16, kFp8, kCastFp8, kCastFp8Pow2, kBytes, kCastNvfp4 };
enum class ScaleLayout : int32_t { kByRow, kByColumn, kUe8m0, kTiled };
enum class Padding : int32_t { kNone, kZero, kZeroAll };
enum class SumOrder : int32_t { kBiasesLast, kBiasesFirst, kRoundOnce };
enum class IdType : int32_t { kInt32, kInt64 };

EXPERTD_HD bool CastsToFp8(Format format) {
  return format == Format::kCastFp8 || format == Format::kCastFp8Pow2;
}

/// Values that share one FP8 scale.
constexpr int kScaleBlock = 128;
/// Values that share one NVFP4 scale, and one word of those.
constexpr int kFp4Block = 16;
constexpr int kFp4WordValues = 4 * kFp4Block;
/// Rows in a tile of ScaleLayout::kTiled.
constexpr int kTileRows = 128;

struct Shape {
  Layout layout;
  Format format;
  int32_t hidden;
  int32_t experts;
  int32_t topk;
  int32_t max_tokens;
  int32_t scale_words;
};

/// The buffers of a command, named as in the public header. Combine's `x_weights` is kXWeights.
enum Buffer : int32_t {
  kX,
  kXScales,
  kXWeights,
  kIds,
  kWeights,
  kBias0,
  kBias1,
  kHandle,
  kOut,
  kOutScales,
  kOutIds,
  kOutWeights,
  kOutTokens,
  kExpertCounts,
  kSourceCounts,
  kMissing,
  kExpertEnds,
  kBuffers
};

/// Fields hold what the caller gave, with 0 for a default, as in the public header.
struct Command {
  Op op;
  Phase phase;
  int32_t lane;
  Shape shape;
  int32_t tokens;
  int32_t capacity;
  IdType id_type;
  ScaleLayout scale_layout;
  int32_t reuse_handle;
  /// Of a pipeline send or receive, which moves `bytes` from kX or to kOut.
  int32_t peer;
  int64_t bytes;
  int64_t x_stride;
  int64_t x_scales_row_stride;
  int64_t x_scales_word_stride;
  int32_t alignment;
  Padding padding;
  SumOrder sum;
  int32_t tag;
  uint8_t whole_weights;
  uint8_t after_count;
  /// Nonzero if an output of a fused call overlaps rows that the call sends. All those rows must
  /// then be sent before the first output is written. SettleOverlaps() sets this.
  uint8_t in_place;
  /// Nonzero in a low-latency command of Phase::kBoth that stands for a send half. The kernel
  /// sends, and goes on to receive only if the peers are on time. See low_latency/going_on.h.
  uint8_t starts;
  /// Always 0. Commands are compared bytewise, so the struct must have no padding.
  uint8_t reserved[4];
  /// MakeReference() values on the way to an engine, and addresses once the command runs. 0 means
  /// no buffer.
  uint64_t buffers[kBuffers];

  template <class T = std::byte>
  EXPERTD_HD T* buffer(Buffer which) const {
    return reinterpret_cast<T*>(buffers[which]);  // NOLINT(performance-no-int-to-ptr)
  }
};

static_assert(sizeof(Command) <= 256, "a doorbell kernel's warp writes it in two passes");

/// A command as an array of words.
template <class Word>
EXPERTD_HD Word WordOf(const Command& command, int index) {
  const Word* const place = reinterpret_cast<const Word*>(&command) + index;
#ifdef __CUDA_ARCH__
  return *place;  // A memcpy() would go byte by byte.
#else
  Word word;
  std::memcpy(&word, place, sizeof word);
  return word;
#endif
}

EXPERTD_HD void SetWordOf(Command& command, int index, uint32_t word) {
  uint32_t* const place = reinterpret_cast<uint32_t*>(&command) + index;
#ifdef __CUDA_ARCH__
  *place = word;
#else
  std::memcpy(place, &word, sizeof word);
#endif
}

/// Memory of a worker's that its engine can see, at the engine's address for it.
struct Region {
  uint64_t address;
  uint64_t bytes;
};

/// Region 0 is never used, so that no reference is 0. Registered buffers follow the heap.
constexpr uint32_t kHeapRegion = 1;
constexpr int kOffsetBits = 48;
constexpr uint64_t kMaxOffset = (uint64_t{1} << kOffsetBits) - 1;

/// Names a place in a region in a way that worker and engine both understand.
EXPERTD_HD constexpr uint64_t MakeReference(uint32_t region, uint64_t offset) {
  return uint64_t{region} << kOffsetBits | offset;
}

}  // namespace expertd
