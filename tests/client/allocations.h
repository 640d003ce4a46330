#pragma once

#include <cstdint>

namespace expertd::test {

/// How often the calling thread has used operator new, in this program or in a library.
uint64_t AllocationsOfThisThread();

}  // namespace expertd::test
