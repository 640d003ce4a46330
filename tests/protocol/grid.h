// A GPU's grid, acted out by threads, so that sanitizers see the protocol's barriers and atomics.
#pragma once

#include <atomic>
#include <barrier>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "kernels/cpu/run.h"
#include "kernels/cpu/team.h"
#include "kernels/relay/context.h"
#include "tests/protocol/store_buffer.h"

namespace expertd::test {

struct GridShape {
  int blocks;
  int warps;
  /// It divides 32.
  int lanes;
};

/// Bytes of rows that a rank has moved across the link to other ranks' windows.
struct Traffic {
  std::atomic<int64_t> written = 0;
  std::atomic<int64_t> read = 0;
  /// Writes to other ranks' flags.
  std::atomic<int64_t> announced = 0;
  /// The most remote rows that any warp has had on their way at once.
  std::atomic<int> max_fetched = 0;
  /// Bytes of sums so far, and as they stood when the rank last wrote a row to a peer.
  std::atomic<int64_t> summed = 0;
  std::atomic<int64_t> summed_while_sending = 0;
  /// How long each row that is written to a peer takes.
  std::chrono::microseconds link_delay{0};
  /// Seeds the delays of the rank's next grid.
  std::atomic<uint64_t> seed = 0;
};

struct BlockMemory {
  explicit BlockMemory(const GridShape& shape, uint64_t seed) : barrier(shape.warps * shape.lanes) {
    for (int thread = 0; thread < shape.warps * shape.lanes; ++thread)
      stores.emplace_back(seed + thread);
    votes.resize(stores.size());
    for (int warp = 0; warp < shape.warps; ++warp) warp_barriers.emplace_back(shape.lanes);
    // A GPU's shared memory starts as garbage too.
    std::memset(static_cast<void*>(&scratch), 0xa5, sizeof scratch);
    std::memset(static_cast<void*>(&block), 0xa5, sizeof block);
    std::memset(static_cast<void*>(&relay_block), 0xa5, sizeof relay_block);
  }

  cpu::Scratch scratch;
  BlockState block;
  RelayBlock relay_block;
  ServeState serve;
  int answers[kMaxWarps];
  std::barrier<> barrier;
  std::deque<std::barrier<>> warp_barriers;
  /// By thread.
  std::deque<StoreBuffer> stores;
  std::vector<int64_t> votes;
  /// The number of the last vote in which a thread said yes.
  std::atomic<int64_t> yes = 0;
};

/// One thread's place in the grid.
class GridTeam : public cpu::Team {
 public:
  /// Doorbell kernels knock, as on a GPU.
  static constexpr bool kStartsEarly = true;
  static void AwaitTurn() { cpu::Team::Pause(0); }

  GridTeam(const GridShape& shape, int block, int thread, BlockMemory& memory, const View& view,
           Traffic& traffic)
      : cpu::Team(&memory.scratch),
        shape_(shape),
        block_(block),
        thread_(thread),
        memory_(memory),
        view_(view),
        traffic_(traffic) {}

  int block() const { return block_; }
  int blocks() const { return shape_.blocks; }
  int thread() const { return thread_; }
  int threads() const { return shape_.warps * shape_.lanes; }
  int warp() const { return thread_ / shape_.lanes; }
  int warps() const { return shape_.warps; }
  int lane_id() const { return thread_ % shape_.lanes; }
  int warp_size() const { return shape_.lanes; }
  BlockMemory& memory() const { return memory_; }

  // A thread that sleeps at a barrier cannot let its stores out meanwhile, so it does that first.
  void Sync() {
    if (threads() == 1) return;
    DrainRows();
    memory_.barrier.arrive_and_wait();
  }
  void SyncWarp() {
    if (warp_size() == 1) return;
    DrainRows();
    memory_.warp_barriers[warp()].arrive_and_wait();
  }
  bool SyncAny(bool value) {
    const int64_t vote = ++memory_.votes[thread_];
    if (value) memory_.yes = vote;
    Sync();
    const bool any = memory_.yes == vote;
    Sync();
    return any;
  }

  template <class Get>
  int OnOneLane(Get get) {
    MoveOnOneLane([&] { memory_.answers[warp()] = get(); });
    return memory_.answers[warp()];
  }
  /// As on a GPU, all lanes get one answer, even if what is tested changes meanwhile.
  template <class Test>
  uint32_t IdsWhere(int count, Test test) {
    return OnOneLane([&] { return static_cast<int>(cpu::Team::IdsWhere(count, test)); });
  }

  template <class Prepare>
  void CopyRow(WarpState& warp, int count, const std::byte* from, int bytes, Prepare prepare,
               bool = false) {
    prepare();
    MoveOnOneLane([&] {
      Count(traffic_.read, from, bytes);
      CountTerms(traffic_.written, warp, count, bytes);
      if (IsRemote(warp.terms[0].row)) {
        std::this_thread::sleep_for(traffic_.link_delay);
        traffic_.summed_while_sending = traffic_.summed.load();
      }
      cpu::Team::CopyRow(warp, count, from, bytes, [] {});
    });
  }
  static int RowsAtOnce(int bytes, int) { return 4096 / bytes; }
  void FetchRow(int place, const SourceRow& from, int, int) {
    if (IsRemote(from.row) && place >= traffic_.max_fetched) traffic_.max_fetched = place + 1;
  }
  void Announce(uint64_t& word, uint64_t value) {
    Count(traffic_.announced, reinterpret_cast<std::byte*>(&word), 1);
    RaiseRelease(word, value);
  }
  template <class Prepare>
  void CastRow(WarpState& warp, int count, const std::byte* from, int values, bool pow2,
               int64_t scales_offset, Prepare prepare) {
    prepare();
    MoveOnOneLane([&] {
      CountTerms(traffic_.written, warp, count, values);
      cpu::Team::CastRow(warp, count, from, values, pow2, scales_offset, [] {});
    });
  }
  template <class Prepare>
  void CastRowToFp4(WarpState& warp, int count, const std::byte* from, int values, float global,
                    int64_t scales_offset, Prepare prepare) {
    prepare();
    MoveOnOneLane([&] {
      CountTerms(traffic_.written, warp, count, values / 2);
      cpu::Team::CastRowToFp4(warp, count, from, values, global, scales_offset, [] {});
    });
  }
  void ZeroRow(std::byte* to, int bytes, bool again) {
    MoveOnOneLane([&] { cpu::Team::ZeroRow(to, bytes, again); });
  }
  void GatherRows(WarpState& warp, int count, int bytes, std::byte* to, uint64_t stride) {
    MoveOnOneLane([&] {
      Count(traffic_.written, to, count * bytes);
      cpu::Team::GatherRows(warp, count, bytes, to, stride);
    });
  }
  static constexpr int kChunkBytesOfWarp = 2 << 10;
  static uint64_t ChunkBytes() { return 16 << 10; }
  static int SumPiece(int terms) { return terms > 2 ? 256 : 512; }
  void SumRows(const WarpState& warp, int first, int values) {
    MoveOnOneLane([&] {
      CountTerms(traffic_.read, warp, warp.sum.terms, 2 * values);
      Count(traffic_.written, warp.sum.to, 2 * values);
      traffic_.summed += int64_t{2} * values;
      cpu::Team::SumRows(warp, first, values);
    });
  }

  static constexpr int kQuickPolls = 2;
  bool OwnsId(int k) const { return k % warp_size() == lane_id(); }
  void Put(Unit& to, Unit unit) {
    if (IsRow(to)) Count(traffic_.written, reinterpret_cast<std::byte*>(&to), sizeof unit);
    stores().Put(to, unit);
  }
  Unit Get(const Unit& from) {
    Count(traffic_.read, reinterpret_cast<const std::byte*>(&from), sizeof from);
    return LoadUnit(from);
  }
  void FenceUnits() { stores().Drain(); }
  void DrainRows() { stores().Drain(); }
  void Pause(uint64_t waited_ns) {
    if (!stores().LetSomeOut()) cpu::Team::Pause(waited_ns);
  }

 private:
  StoreBuffer& stores() const { return memory_.stores[thread_]; }

  bool IsRow(const Unit& unit) const {
    const WindowLayout& layout = view_.layout;
    const uint64_t offset =
        (reinterpret_cast<uint64_t>(&unit) - reinterpret_cast<uint64_t>(view_.windows)) %
        view_.window_bytes;
    const uint64_t inboxes = layout.inbox_offset(0, 0, 0);
    return offset < inboxes || (offset - inboxes) % layout.inbox_bytes() >= layout.packet_bytes();
  }

  template <class Move>
  void MoveOnOneLane(Move move) {
    SyncWarp();
    if (lane_id() == warp_size() - 1) move();
    SyncWarp();
  }

  bool IsRemote(const std::byte* row) const {
    const auto within = [&](int first, int end) {
      return std::less_equal<>()(view_.window(first), row) && std::less<>()(row, view_.window(end));
    };
    return within(view_.first_local(), view_.first_local() + view_.locals()) &&
           !within(view_.rank, view_.rank + 1);
  }
  void Count(std::atomic<int64_t>& total, const std::byte* row, int bytes) const {
    if (IsRemote(row)) total += bytes;
  }
  void CountTerms(std::atomic<int64_t>& total, const WarpState& warp, int count, int bytes) const {
    for (int i = 0; i < count; ++i) Count(total, warp.terms[i].row, bytes);
  }

  const GridShape shape_;
  const int block_;
  const int thread_;
  BlockMemory& memory_;
  const View& view_;
  Traffic& traffic_;
};

/// Runs kernel(team) on every thread of a grid, and waits for them all.
template <class Kernel>
void LaunchGrid(const GridShape& shape, const View& view, Traffic& traffic, Kernel kernel) {
  std::vector<std::unique_ptr<BlockMemory>> memories;
  std::vector<std::jthread> threads;
  for (int block = 0; block < shape.blocks; ++block) {
    BlockMemory* memory =
        memories.emplace_back(std::make_unique<BlockMemory>(shape, traffic.seed += 1000)).get();
    for (int thread = 0; thread < shape.warps * shape.lanes; ++thread) {
      threads.emplace_back([&, block, thread, memory] {
        GridTeam team(shape, block, thread, *memory, view, traffic);
        kernel(team);
      });
    }
  }
}

}  // namespace expertd::test
