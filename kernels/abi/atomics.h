// Atomic access to words that other threads, processes or GPUs share.
#pragma once

#include <atomic>

#include "kernels/abi/portable.h"

namespace expertd {

/// Which threads share a word. Host code treats both scopes alike.
enum class Scope { kGpu, kSystem };

// On the GPU these words are always in global memory. libcu++ cannot be told so, and tests each
// address for shared memory. It also offers no reduction (`red`), which unlike an atomic needs no
// reply from across a link.
#ifdef __CUDA_ARCH__
#define EXPERTD_ATOMIC(host, operation, rest, ...)                     \
  if constexpr (kScope == Scope::kGpu) {                               \
    asm volatile(operation ".gpu.global" rest __VA_ARGS__ : "memory"); \
  } else {                                                             \
    asm volatile(operation ".sys.global" rest __VA_ARGS__ : "memory"); \
  }
#else
#define EXPERTD_ATOMIC(host, ...)                                    \
  const std::atomic_ref<uint64_t> atom(const_cast<uint64_t&>(word)); \
  host
#endif

// clang-format off
template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t LoadRelaxed(const uint64_t& word) {
  uint64_t value = 0;
  EXPERTD_ATOMIC(value = atom.load(std::memory_order_relaxed),
                 "ld.relaxed", ".u64 %0, [%1];", : "=l"(value) : "l"(&word));
  return value;
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t LoadAcquire(const uint64_t& word) {
  uint64_t value = 0;
  EXPERTD_ATOMIC(value = atom.load(std::memory_order_acquire),
                 "ld.acquire", ".u64 %0, [%1];", : "=l"(value) : "l"(&word));
  return value;
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void StoreRelaxed(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(atom.store(value, std::memory_order_relaxed),
                 "st.relaxed", ".u64 [%0], %1;", : : "l"(&word), "l"(value));
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void StoreRelease(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(atom.store(value, std::memory_order_release),
                 "st.release", ".u64 [%0], %1;", : : "l"(&word), "l"(value));
}

/// Two stores with release order at system scope, for the price of one fence.
EXPERTD_HD void StoreBothRelease(uint64_t& word, uint64_t value, uint64_t& next, uint64_t next_value) {
#ifdef __CUDA_ARCH__
  asm volatile("fence.acq_rel.sys;" ::: "memory");
  StoreRelaxed(word, value);
  StoreRelaxed(next, next_value);
#else
  StoreRelease(word, value);
  StoreRelease(next, next_value);
#endif
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void AddRelease(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(atom.fetch_add(value, std::memory_order_release),
                 "red.release", ".add.u64 [%0], %1;", : : "l"(&word), "l"(value));
}

// RaiseRelaxed() and RaiseRelease() are an atomic maximum of `word` and `value`.

#ifndef __CUDA_ARCH__
inline void RaiseOnHost(std::atomic_ref<uint64_t> atom, uint64_t value, std::memory_order order) {
  uint64_t old = atom.load(std::memory_order_relaxed);
  while (old < value && !atom.compare_exchange_weak(old, value, order, std::memory_order_relaxed)) {
  }
}
#endif

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void RaiseRelaxed(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(RaiseOnHost(atom, value, std::memory_order_relaxed),
                 "red.relaxed", ".max.u64 [%0], %1;", : : "l"(&word), "l"(value));
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void RaiseRelease(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(RaiseOnHost(atom, value, std::memory_order_release),
                 "red.release", ".max.u64 [%0], %1;", : : "l"(&word), "l"(value));
}

/// Adds to a counter of the rank's own, and waits for nothing.
template <Scope kScope = Scope::kGpu>
EXPERTD_HD void Accumulate(uint64_t& word, uint64_t value) {
  EXPERTD_ATOMIC(atom.fetch_add(value, std::memory_order_relaxed),
                 "red.relaxed", ".add.u64 [%0], %1;", : : "l"(&word), "l"(value));
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void OrRelaxed(uint64_t& word, uint64_t bits) {
  EXPERTD_ATOMIC(atom.fetch_or(bits, std::memory_order_relaxed),
                 "red.relaxed", ".or.b64 [%0], %1;", : : "l"(&word), "l"(bits));
}

/// Returns the old value.
template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t AddRelaxed(uint64_t& word, uint64_t value) {
  uint64_t old = 0;
  EXPERTD_ATOMIC(old = atom.fetch_add(value, std::memory_order_relaxed),
                 "atom.relaxed", ".add.u64 %0, [%1], %2;", : "=l"(old) : "l"(&word), "l"(value));
  return old;
}

/// Returns the old value.
template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t AddAcquireRelease(uint64_t& word, uint64_t value) {
  uint64_t old = 0;
  EXPERTD_ATOMIC(old = atom.fetch_add(value, std::memory_order_acq_rel),
                 "atom.acq_rel", ".add.u64 %0, [%1], %2;", : "=l"(old) : "l"(&word), "l"(value));
  return old;
}

/// Returns the old value.
template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t ExchangeRelaxed(uint64_t& word, uint64_t value) {
  uint64_t old = 0;
  EXPERTD_ATOMIC(old = atom.exchange(value, std::memory_order_relaxed),
                 "atom.relaxed", ".exch.b64 %0, [%1], %2;", : "=l"(old) : "l"(&word), "l"(value));
  return old;
}

/// Returns whether `word` was `expected`, and so became `value`.
template <Scope kScope = Scope::kSystem>
EXPERTD_HD bool Replace(uint64_t& word, uint64_t expected, uint64_t value) {
  uint64_t old = expected;
  EXPERTD_ATOMIC(atom.compare_exchange_strong(old, value, std::memory_order_acq_rel),
                 "atom.acq_rel", ".cas.b64 %0, [%1], %2, %3;",
                 : "=l"(old) : "l"(&word), "l"(expected), "l"(value));
  return old == expected;
}
// clang-format on

#undef EXPERTD_ATOMIC

/// Stores a value that other lanes of the warp may store there too. The GPU merges such stores, but
/// host threads would race.
template <class Word>
EXPERTD_HD void StoreAlike(Word& word, std::type_identity_t<Word> value) {
#ifdef __CUDA_ARCH__
  word = value;
#else
  std::atomic_ref(word).store(value, std::memory_order_relaxed);
#endif
}

/// Loads a word that the kernel of the group's other lane may be storing.
EXPERTD_HD int32_t LoadAlike(int32_t& word) {
#ifdef __CUDA_ARCH__
  return static_cast<volatile int32_t&>(word);
#else
  return std::atomic_ref(word).load(std::memory_order_relaxed);
#endif
}

// Relaxed updates of a word that only one block's threads share. Each returns the old value.

EXPERTD_HD uint32_t BlockLoad(uint32_t& word) {
#ifdef __CUDA_ARCH__
  return static_cast<volatile uint32_t&>(word);
#else
  return std::atomic_ref(word).load(std::memory_order_relaxed);
#endif
}

EXPERTD_HD uint32_t BlockAdd(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(&word, value);
#else
  return std::atomic_ref(word).fetch_add(value, std::memory_order_relaxed);
#endif
}

/// BlockAdd() with acquire and release order among the block's threads.
EXPERTD_HD uint32_t BlockAddInOrder(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  __threadfence_block();
  const uint32_t old = atomicAdd(&word, value);
  __threadfence_block();
  return old;
#else
  return std::atomic_ref(word).fetch_add(value, std::memory_order_acq_rel);
#endif
}

EXPERTD_HD uint32_t BlockOr(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicOr(&word, value);
#else
  return std::atomic_ref(word).fetch_or(value, std::memory_order_relaxed);
#endif
}

EXPERTD_HD uint32_t BlockMax(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicMax(&word, value);
#else
  std::atomic_ref shared(word);
  uint32_t old = shared.load(std::memory_order_relaxed);
  while (old < value && !shared.compare_exchange_weak(old, value, std::memory_order_relaxed)) {
  }
  return old;
#endif
}

}  // namespace expertd
