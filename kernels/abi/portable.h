// What lets one source compile for the host and for the device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define EXPERTD_HD __host__ __device__ __forceinline__
/// For failure paths, which should stay out of the instruction cache.
#define EXPERTD_COLD inline __host__ __device__ __noinline__ __attribute__((cold))
/// Follows the parameters of a lambda that holds a whole operation. If not inlined, the lambda
/// would keep team and context in local memory, which CUDA 13.0 miscompiles.
#define EXPERTD_INLINED __attribute__((always_inline))
#else
#define EXPERTD_INLINED
#define EXPERTD_HD inline
#define EXPERTD_COLD inline
#endif

#ifdef __CUDA_ARCH__
#define EXPERTD_UNROLL _Pragma("unroll")
/// Most loops run once or twice. Instruction fetch is a large part of a small operation's time, and
/// the compiler's unrolling would triple the instructions.
#define EXPERTD_ROLLED _Pragma("unroll 1")
#else
#define EXPERTD_UNROLL
#define EXPERTD_ROLLED
#endif

/// Moves the code that a condition guards out of the way of the rest.
#define EXPERTD_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace expertd {

#ifdef __CUDA_ARCH__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

template <class T>
EXPERTD_HD constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
EXPERTD_HD constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
EXPERTD_HD constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

EXPERTD_HD constexpr uint64_t AlignUp(uint64_t bytes, uint64_t alignment) {
  return CeilDiv(bytes, alignment) * alignment;
}

EXPERTD_HD int PopCount(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

/// The index of the lowest set bit. `bits` is not 0.
EXPERTD_HD int LowestBit(uint32_t bits) { return PopCount((bits - 1) & ~bits); }

/// The number of bits that `value` needs.
EXPERTD_HD int BitWidth(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(value));
#else
  return value == 0 ? 0 : 32 - __builtin_clz(value);
#endif
}

/// a / b, for a below 2^16. A GPU emulates integer division, at five times the cost of this.
EXPERTD_HD int SmallQuotient(int a, int b) {
#ifdef __CUDA_ARCH__
  return static_cast<int>(__fdividef(static_cast<float>(a) + 0.5F, static_cast<float>(b)));
#else
  return a / b;
#endif
}

/// Divides by multiplying, which a GPU does twenty times as fast. It is exact while the product of
/// dividend and divisor is below 2^31.
struct Divisor {
  uint32_t factor;

  EXPERTD_HD static Divisor For(uint32_t divisor) {
    return {(uint32_t{1} << 31) / Max(divisor, 1U) + 1};
  }
  EXPERTD_HD int Into(uint32_t dividend) const {
    return static_cast<int>(uint64_t{dividend} * factor >> 31);
  }
};

/// The bits below `index`, which is less than 32.
EXPERTD_HD constexpr uint32_t BitsBelow(int index) { return (uint32_t{1} << index) - 1; }

/// BitsBelow() for any `index`: no bits if it is negative, and all bits from 32 on.
EXPERTD_HD uint32_t BitsBelowAny(int index) {
#ifdef __CUDA_ARCH__
  return __funnelshift_lc(~0U, 0, Max(index, 0));
#else
  return index >= 32 ? ~0U : BitsBelow(Max(index, 0));
#endif
}

/// Whether 0 <= index < limit, for a limit that is not negative.
EXPERTD_HD constexpr bool InRange(int64_t index, int64_t limit) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(limit);
}

/// InRange() for 32-bit values, in half the instructions.
EXPERTD_HD constexpr bool InRange32(int32_t index, int32_t limit) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(limit);
}

/// Tells nvcc that the address is in global memory. It cannot know that of a pointer loaded from
/// shared memory, and would assume that each store through the pointer may change shared memory.
template <class T>
EXPERTD_HD T* InGlobalMemory(T* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

/// The object that lies `offset` bytes behind `base`.
template <class T>
EXPERTD_HD T* At(std::byte* base, uint64_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

}  // namespace expertd
