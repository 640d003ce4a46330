#include "kernels/cpu/team.h"

#include <bit>
#include <chrono>
#include <thread>

#include "base/futex.h"

namespace expertd::cpu {

static_assert(std::endian::native == std::endian::little, "a futex is a word's low half");

uint64_t Team::Now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Team::Pause(uint64_t waited_ns) {
  constexpr uint64_t kYieldNs = 1'000'000;
  constexpr uint64_t kLongestSleepNs = 2'000'000;
  if (waited_ns < kYieldNs) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::nanoseconds(Min(waited_ns / 32, kLongestSleepNs)));
}

void Team::Wake(uint64_t& word, uint64_t value) {
  if (LoadRelaxed(word) >= value) return;
  RaiseRelease(word, value);
  WakeSleepers(word);
}

void Team::Sleep(uint64_t& word, uint64_t seen) { SleepOn(word, seen, nullptr); }

}  // namespace expertd::cpu
