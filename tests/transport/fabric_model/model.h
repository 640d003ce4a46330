// A stand-in for libfabric that has the providers `efa` and `cxi`, with two NICs each. The real
// library's `tcp` carries their bytes on loopback. It holds its caller to the rules that their
// manuals and sources state, and shows nothing of their speed or their firmware.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace expertd::test::fabric {

/// A call that breaks one of these fails, and is counted.
enum Rule {
  /// Both providers call CUDA as they start and as they register a GPU's memory.
  kCudaContext,
  /// Unless the endpoint forbids calls of CUDA, EFA sets an attribute that VMM memory refuses.
  kNoCudaCalls,
  /// Without a peer-memory driver, EFA up to release 2.4 takes a GPU's memory only as a dma-buf.
  kDmaBuf,
  /// On EFA a write with data takes no receive, so only the queue's size keeps it from overflowing.
  kRoomForCompletions,
  /// Without its cache, CXI pins each receive's buffer, and each write's unless it is told to use
  /// the caller's descriptors.
  kNoPinning,
  /// A wait object costs both providers latency, and a GPU's proxy polls anyway.
  kNoWaitObject,
  /// What every caller owes: the modes of registration, and structs as large as the interface's.
  kBasics,
  kRules,
};

constexpr int kNics = 2;

struct Model {
  /// A bit for each rule.
  std::atomic<uint32_t> enforced = ~0U;
  std::array<std::atomic<int>, kRules> breaches{};
  /// Stands for cuCtxGetCurrent().
  std::atomic<bool (*)()> has_context = +[] { return false; };
  /// Whether libfabric has found CUDA, and whether EFA reaches a GPU's memory without copies.
  std::atomic<bool> has_cuda = true;
  std::atomic<bool> has_peer_access = true;
  std::array<std::atomic<uint64_t>, kNics> written_bytes{};
};

}  // namespace expertd::test::fabric

/// The stand-in's one model. A test looks it up with dlsym().
extern "C" expertd::test::fabric::Model* expertd_fabric_model();
