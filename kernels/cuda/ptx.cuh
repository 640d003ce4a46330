// Inline PTX, under plain names.
#pragma once

#include <cstddef>
#include <cstdint>

namespace expertd::ptx {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Returns `shared`, given a `zero` that the compiler cannot see. Otherwise the compiler recomputes
/// the address for each access, from a special register that is slow to read.
template <class T>
__device__ __forceinline__ T* KeepInRegister(T* shared, uint32_t zero) {
  return static_cast<T*>(__cvta_shared_to_generic(SharedAddress(shared) + zero * threadIdx.x * 16));
}

__device__ __forceinline__ uint64_t NowNs() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// With programmatic dependent launch, waits until the stream's previous kernel has ended.
__device__ __forceinline__ void AwaitEarlierKernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Lets the stream's next kernel start early, if it was launched so, once all blocks call this.
__device__ __forceinline__ void LetNextKernelStart() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// These order ordinary accesses against TMA copies. One fence for both spaces is far slower.

__device__ __forceinline__ void FenceProxyGlobal() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void FenceProxyShared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void Prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Initialises an mbarrier with an arrival count of 1.
__device__ __forceinline__ void InitBarrier(uint32_t barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void ArriveExpecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void Expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void LoadWordAsync(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Waits for this thread's LoadWordAsync().
__device__ __forceinline__ void AwaitWords() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Needs no time limit: it waits only for copies under way, and for no other thread or rank.
__device__ __forceinline__ void AwaitBarrier(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (done == 0);
}

/// Addresses and sizes of bulk (TMA) copies are multiples of 16.
__device__ __forceinline__ void BulkLoad(uint32_t to, const void* from, uint32_t bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

/// The L2 policy for bytes that nobody reads again.
__device__ __forceinline__ uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void BulkLoadOnce(uint32_t to, const void* from, uint32_t bytes,
                                             uint32_t barrier) {
  const uint64_t policy = EvictFirst();
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void BulkPrefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ __forceinline__ void BulkPrefetchOnce(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(EvictFirst()));
}

__device__ __forceinline__ void BulkStore(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

#if __CUDA_ARCH__ >= 1000
/// Clears shared memory, in multiples of 8 bytes. Through CUDA 13.0 the size must have 64 bits.
__device__ __forceinline__ void BulkZero(uint32_t to, uint64_t bytes) {
  asm volatile("st.bulk.weak.shared::cta [%0], %1, 0;" ::"r"(to), "l"(bytes) : "memory");
}
#endif

__device__ __forceinline__ void CommitBulkStores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// After this, the shared memory that this thread's stores came from may be written again.
__device__ __forceinline__ void AwaitBulkStoreReads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void AwaitBulkStores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// A store that the compiler knows not to alias shared memory, so it need not reload from there.
__device__ __forceinline__ void Store(void* to, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w));
}

__device__ __forceinline__ uint4 Load(const void* from) {
  uint4 value;
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

/// Load() for bytes that nobody reads again, which the caches evict first.
__device__ __forceinline__ uint4 LoadOnce(const void* from) {
  uint4 value;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

/// LoadOnce() if `wanted`, else zeros. The predicate is inside the asm, or the compiler would
/// serialise several such loads through the same registers.
__device__ __forceinline__ uint4 LoadOnceIf(bool wanted, const void* from) {
  uint4 value{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(from), "r"(static_cast<uint32_t>(wanted)));
  return value;
}

__device__ __forceinline__ void FenceSystem() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// Two floats as BF16, with `low` in the low half.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Two floats as saturated E4M3, with `low` in the low byte.
__device__ __forceinline__ uint32_t PackFp8(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float LowBf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float HighBf16(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000);
}

}  // namespace expertd::ptx
