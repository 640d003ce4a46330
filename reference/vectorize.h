#pragma once

namespace expertd::reference {

#if defined(__x86_64__)
template <class Loop>
__attribute__((target("avx2,fma"), flatten)) void RunWithAvx2(const Loop& loop) {
  // A local copy tells the compiler that the loop's stores leave its captures alone.
  const Loop copy = loop;
  copy();
}
#endif

/// Runs `loop`, compiled for AVX2 and FMA where the processor has them. Results are the same.
template <class Loop>
void Vectorized(const Loop& loop) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return RunWithAvx2(loop);
#endif
  loop();
}

}  // namespace expertd::reference
