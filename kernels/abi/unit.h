// The unit in which the low-latency protocol moves everything: 16 bytes that arrive together.
#pragma once

#include "kernels/abi/atomics.h"

namespace expertd {

struct alignas(16) Unit {
  uint32_t words[4];
};

// PTX makes a relaxed .b128 access atomic, at system scope too, from sm_70 on. It makes no such
// promise for vector types or anything wider. A host has no 16-byte atomic access, so there the
// first eight bytes, which show that the unit has arrived, are stored last and loaded first.

EXPERTD_HD void StoreUnit(Unit& to, Unit unit) {
  const uint64_t low = unit.words[0] | uint64_t{unit.words[1]} << 32;
  const uint64_t high = unit.words[2] | uint64_t{unit.words[3]} << 32;
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.sys.global.b128 [%0], v; }" ::"l"(&to),
      "l"(low), "l"(high));
#else
  auto* halves = reinterpret_cast<uint64_t*>(&to);
  StoreRelaxed(halves[1], high);
  StoreRelease(halves[0], low);
#endif
}

EXPERTD_HD Unit LoadUnit(const Unit& from) {
  uint64_t low = 0;
  uint64_t high = 0;
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(low), "=l"(high)
               : "l"(&from));
#else
  const auto* halves = reinterpret_cast<const uint64_t*>(&from);
  low = LoadAcquire(halves[0]);
  high = LoadRelaxed(halves[1]);
#endif
  return {{static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32),
           static_cast<uint32_t>(high), static_cast<uint32_t>(high >> 32)}};
}

}  // namespace expertd
