#pragma once

#include <gmock/gmock.h>

#include <thread>

#include "absl/time/clock.h"
#include "tests/support/eventually.h"
#include "tests/transport/network.h"

#define ASSERT_STARTS(rig, ...) ASSERT_EQ((rig).Start(__VA_ARGS__), absl::OkStatus())
#define SKIP_WITHOUT_SOFT_ROCE()                                                \
  do {                                                                          \
    if (!HasSoftRoce()) GTEST_SKIP() << "skipped: not under scripts/soft-roce"; \
  } while (false)
#define SKIP_WITHOUT_STAND_IN()                                                              \
  do {                                                                                       \
    if (FabricModel() == nullptr) GTEST_SKIP() << "skipped: not under libfabric's stand-in"; \
  } while (false)

namespace expertd::test {

/// Long enough for a wrong proxy to show itself. A right one passes however long it is.
constexpr std::chrono::milliseconds kAWhile{100};

inline uint64_t Pattern(uint64_t seed, uint64_t index) {
  return (seed + 1) * 0x9e3779b97f4a7c15 + index;
}

inline void Fill(std::span<uint64_t> words, uint64_t seed) {
  for (size_t index = 0; index < words.size(); ++index) words[index] = Pattern(seed, index);
}

inline bool Holds(std::span<const uint64_t> words, uint64_t seed) {
  size_t index = 0;
  while (index < words.size() && words[index] == Pattern(seed, index)) ++index;
  return index == words.size();
}

/// Fills the start of the outbox for `peer`, and puts it.
inline void Send(const Rig& rig, int rank, int peer, uint64_t bytes, uint64_t seed, int lane = 0) {
  Fill(rig.words(rank, rig.outbox(peer, lane), bytes), seed);
  EXPECT_TRUE(rig.Put(rank, {lane, peer, rig.inbox(rank, lane), rig.outbox(peer, lane), bytes}));
}

inline bool Received(const Rig& rig, int rank, int source, uint64_t bytes, uint64_t seed,
                     int lane = 0) {
  return Holds(rig.words(rank, rig.inbox(source, lane), bytes), seed);
}

}  // namespace expertd::test
