// Atomic access to words that other threads, processes or GPUs share.
#pragma once

#include <atomic>

#include "kernels/protocol/portable.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace expertd {

/// Who shares a word. The host makes no difference between them.
enum class Scope { kGpu, kSystem };

#ifdef __CUDA_ARCH__
namespace order = cuda::std;
template <Scope kScope>
using AtomicWord = cuda::atomic_ref<uint64_t, kScope == Scope::kGpu ? cuda::thread_scope_device
                                                                    : cuda::thread_scope_system>;
#else
namespace order = std;
template <Scope>
using AtomicWord = std::atomic_ref<uint64_t>;
#endif

template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t LoadRelaxed(const uint64_t& word) {
  return AtomicWord<kScope>(const_cast<uint64_t&>(word)).load(order::memory_order_relaxed);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t LoadAcquire(const uint64_t& word) {
  return AtomicWord<kScope>(const_cast<uint64_t&>(word)).load(order::memory_order_acquire);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void StoreRelaxed(uint64_t& word, uint64_t value) {
  AtomicWord<kScope>(word).store(value, order::memory_order_relaxed);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void StoreRelease(uint64_t& word, uint64_t value) {
  AtomicWord<kScope>(word).store(value, order::memory_order_release);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t AddRelaxed(uint64_t& word, uint64_t value) {
  return AtomicWord<kScope>(word).fetch_add(value, order::memory_order_relaxed);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD void AddRelease(uint64_t& word, uint64_t value) {
  AtomicWord<kScope>(word).fetch_add(value, order::memory_order_release);
}

template <Scope kScope = Scope::kSystem>
EXPERTD_HD uint64_t AddAcquireRelease(uint64_t& word, uint64_t value) {
  return AtomicWord<kScope>(word).fetch_add(value, order::memory_order_acq_rel);
}

/// Returns whether `word` was `expected`, and so became `value`.
template <Scope kScope = Scope::kSystem>
EXPERTD_HD bool Replace(uint64_t& word, uint64_t expected, uint64_t value) {
  return AtomicWord<kScope>(word).compare_exchange_strong(expected, value,
                                                          order::memory_order_acq_rel);
}

// Relaxed updates of a word that only one block's threads share. Each returns the old value.

EXPERTD_HD uint32_t BlockAdd(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(&word, value);
#else
  return std::atomic_ref(word).fetch_add(value, std::memory_order_relaxed);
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
