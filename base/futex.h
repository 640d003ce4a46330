// Sleeping on a word of memory that processes share. Only its low 32 bits count.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdint>
#include <ctime>

namespace expertd {

inline void WakeSleepers(uint64_t& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

/// Sleeps while the word equals `seen`, but may wake early. A null `limit` means no timeout.
inline void SleepOn(uint64_t& word, uint64_t seen, const timespec* limit) {
  syscall(SYS_futex, &word, FUTEX_WAIT, static_cast<uint32_t>(seen), limit, nullptr, 0);
}

}  // namespace expertd
