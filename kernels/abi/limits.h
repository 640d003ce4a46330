#pragma once

#include <cstdint>

namespace expertd {

/// Changes whenever a struct in shared memory does. A client that maps memory needs the daemon's.
constexpr uint32_t kProtocolVersion = 9;

constexpr int kMaxRanks = 1024;
constexpr int kMaxNodeRanks = 72;
constexpr int kMaxExperts = 4096;
constexpr int kMaxTopk = 32;
constexpr int kMaxHidden = 32768;
constexpr int kHiddenMultiple = 8;
constexpr int kMaxScaleWords = 2048;
constexpr int kMaxAlignment = 4096;
/// With kMaxRanks, this keeps every count of rows below 2^31.
constexpr int kMaxTokens = 1 << 19;
constexpr int kMaxCapacity = kMaxTokens * kMaxNodeRanks;
constexpr int64_t kMaxStride = int64_t{1} << 26;
constexpr int kMaxSms = 256;
constexpr int kLanes = 2;
/// An engine's region table has an unused entry 0, the heap, the worker's registered buffers, from
/// this index on the allocations that libexpertd shares automatically, and last Board::counts.
constexpr int kFirstSharedRegion = 1024;
/// The most allocations that a library keeps shared. As many again may be waiting to be closed.
constexpr int kMaxSharedAllocations = 2048;
constexpr int kEndOfSharedRegions = kFirstSharedRegion + 2 * kMaxSharedAllocations;
constexpr int kCountsRegion = kEndOfSharedRegions;
constexpr int kMaxRegions = kCountsRegion + 1;
/// The most VMM allocations in one region, whose descriptors must fit one message of a socket.
constexpr int kMaxRegionPieces = 250;
constexpr uint64_t kMinSlotBytes = uint64_t{32} << 10;
constexpr uint64_t kMaxSlotBytes = uint64_t{16} << 30;
constexpr uint64_t kMaxHeapBytes = uint64_t{512} << 30;
constexpr uint64_t kMaxPipeBytes = uint64_t{512} << 20;
constexpr int kMaxPipeDepth = 64;
constexpr uint64_t kMaxFirstSequence = (uint64_t{1} << 47) - 1;

}  // namespace expertd
