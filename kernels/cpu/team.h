#pragma once

#include <cstring>

#include "kernels/cpu/rows.h"

namespace expertd::cpu {

/// The part of a block's shared memory that each protocol uses in its own way.
union Scratch {
  Scratch() {}

  PlanScratch plan;
  low_latency::Shared low_latency;
};

/// The calling thread, as a team of one block of one warp of one thread.
class Team {
 public:
  explicit Team(Scratch* scratch) : scratch_(scratch) {}

  static int block() { return 0; }
  static int blocks() { return 1; }
  static int thread() { return 0; }
  static int threads() { return 1; }
  static int warp() { return 0; }
  static int warps() { return 1; }
  static int lane_id() { return 0; }
  static int warp_size() { return 1; }

  static void Sync() {}
  static bool SyncAny(bool value) { return value; }
  static void SyncWarp() {}

  template <class Test>
  static uint32_t IdsWhere(int topk, Test test) {
    uint32_t bits = 0;
    for (int k = 0; k < topk; ++k) bits |= test(k) ? uint32_t{1} << k : 0;
    return bits;
  }
  static uint32_t IdsLike(int topk, const int32_t* values, int k) {
    return IdsWhere(topk, [&](int other) { return values[other] == values[k]; });
  }

  template <class Get>
  static int OnOneLane(Get get) {
    return get();
  }
  static void Announce(uint64_t& word, uint64_t value) { RaiseRelease(word, value); }
  static void Prefetch(const std::byte*) {}
  static void NearsEnd() {}

  static uint64_t Now();
  /// Yields, and sleeps once a wait is long, so that many ranks can share few cores.
  static void Pause(uint64_t waited_ns);

  static constexpr bool kStartsEarly = false;
  static void PublishWord(uint64_t& word, uint64_t value) { StoreRelease(word, value); }
  static void Wake(uint64_t& word, uint64_t value);
  /// Sleeps until Wake(), unless `word` is no longer `seen`. It may return early.
  static void Sleep(uint64_t& word, uint64_t seen);

  static constexpr int kChunkBytesOfWarp = 1 << 20;
  static uint64_t ChunkBytes() { return 512 << 10; }
  PlanScratch& plan_scratch() const { return scratch_->plan; }

  template <class Prepare>
  static void CopyRow(WarpState& warp, int count, const std::byte* from, int bytes, Prepare prepare,
                      bool = false) {
    prepare();
    cpu::CopyRow(Terms(warp, count), from, bytes);
  }
  static int RowsAtOnce(int, int) { return 1; }
  static void FetchRow(int, const SourceRow&, int, int) {}
  static void AwaitFetched() {}
  static SourceRow Fetched(int, const SourceRow& from, int, int) { return from; }
  template <class Prepare>
  static void CastRow(WarpState& warp, int count, const std::byte* from, int values, bool pow2,
                      int64_t scales_offset, Prepare prepare) {
    prepare();
    cpu::CastRow(Terms(warp, count), from, values, pow2, scales_offset);
  }
  template <class Prepare>
  static void CastRowToFp4(WarpState& warp, int count, const std::byte* from, int values,
                           float global, int64_t scales_offset, Prepare prepare) {
    prepare();
    cpu::CastRowToFp4(Terms(warp, count), from, values, global, scales_offset);
  }
  static void ZeroRow(std::byte* to, int bytes, bool) { std::memset(to, 0, bytes); }
  static void GatherRows(WarpState& warp, int count, int bytes, std::byte* to, uint64_t stride) {
    cpu::GatherRows(Terms(warp, count), bytes, to, stride);
  }
  static int SumPiece(int) { return kMaxHidden; }
  static void SumRows(const WarpState& warp, int first, int values) {
    cpu::SumRows(Terms(warp, warp.sum.terms), first, values, warp.sum.to);
  }
  static void PrefetchRow(const std::byte*, int) {}
  static void DrainRows() {}
  static void FenceRows() {}

  // The further members that the low-latency protocol needs.

  using Eight = cpu::Eight;
  template <class T>
  struct PerId {
    T values[kMaxTopk];

    T& operator[](int k) { return values[k]; }
    const T& operator[](int k) const { return values[k]; }
    T Of(int k) const { return values[k]; }
  };
  static constexpr int kQuickPolls = 0;

  low_latency::Shared& low_latency_memory() const { return scratch_->low_latency; }

  template <class Visit>
  static void ForIds(int topk, Visit visit) {
    for (int k = 0; k < topk; ++k) visit(k);
  }
  template <class Test>
  static bool AllIds(int topk, Test test) {
    bool all = true;
    ForIds(topk, [&](int k) { all &= test(k); });
    return all;
  }
  static bool OwnsId(int) { return true; }
  static PerId<uint32_t> IdsAlike(int topk, const PerId<int>& ids) {
    PerId<uint32_t> alike{};
    ForIds(topk, [&](int k) { alike[k] = IdsLike(topk, ids.values, k); });
    return alike;
  }

  static void Put(Unit& to, Unit unit) { StoreUnit(to, unit); }
  static Unit Get(const Unit& from) { return LoadUnit(from); }
  /// On a host, StoreUnit() and LoadUnit() already have release and acquire order.
  static void FenceUnits() {}
  static Unit Load(const std::byte* from) {
    Unit unit;
    std::memcpy(&unit, from, sizeof unit);
    return unit;
  }
  static Unit LoadOnceIf(bool wanted, const std::byte* from) {
    return wanted ? Load(from) : Unit{};
  }
  static void PrefetchOnce(const std::byte*, int) {}
  static void Store(std::byte* to, const Unit& unit) { std::memcpy(to, &unit, sizeof unit); }
  struct ToCast {
    const std::byte* row;
    int unit;
    int values;
  };
  static ToCast LoadToCast(const std::byte* row, int unit, int values) {
    return {row, unit, values};
  }
  static low_latency::Cast CastUnit(const ToCast& place, bool pow2) {
    return cpu::CastUnit(place.row, place.unit, place.values, pow2);
  }

 private:
  static std::span<const Term> Terms(const WarpState& warp, int count) {
    return {warp.terms, static_cast<size_t>(count)};
  }

  Scratch* scratch_;
};

}  // namespace expertd::cpu
