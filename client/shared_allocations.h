#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "kernels/host/backend.h"

namespace expertd::client {

/// The calls by which an engine opens and closes a worker's allocations.
class Sharer {
 public:
  virtual ~Sharer() = default;

  virtual absl::Status ShareIpc(uint32_t region, const IpcHandle& handle, uint64_t bytes) = 0;
  /// `bytes` is the size of all `fds` together.
  virtual absl::Status ShareFds(uint32_t region, std::span<const int> fds, uint64_t bytes) = 0;
  /// Returns whether they are closed, and their numbers free.
  virtual absl::StatusOr<bool> Unshare(std::span<const uint32_t> regions) = 0;
};

/// Shares the caller's own allocations with its engine, each when a call first uses it.
///
/// A region is one allocation or, where VMM has mapped several side by side, the run of them that a
/// buffer has touched. Every use compares the driver's allocation ids, so an allocation is never
/// mistaken for an earlier one at its address. An open region keeps its memory alive, so a thread
/// looks for allocations that the caller has freed, and has the engine close their regions. Any
/// thread may call any method.
class SharedAllocations {
 public:
  /// The call that uses a buffer.
  struct Use {
    int lane;
    /// What Board::ended will reach with the call's end, or 0 if a graph is capturing it.
    uint64_t ticket;
  };

  struct Limits {
    int max_shared = kMaxSharedAllocations;
    absl::Duration sweep_every = absl::Milliseconds(100);
  };

  SharedAllocations(Backend& backend, Sharer& sharer, const Board& board, Limits limits);
  /// Closes no region: the engine closes them all when it ends.
  ~SharedAllocations();

  /// The reference for a buffer, or 0 if it cannot be shared. For an allocation that has been seen
  /// before, it makes no RPC and allocates nothing.
  absl::StatusOr<uint64_t> Resolve(uint64_t address, uint64_t bytes, Use use)
      ABSL_LOCKS_EXCLUDED(changing_, mutex_);
  /// Releases the `use` of a call that was refused after Resolve(), and so will never end.
  void Retract(Use use) ABSL_LOCKS_EXCLUDED(changing_, mutex_);

  /// Shares memory of the library's own for good, and returns its region.
  absl::StatusOr<uint32_t> ShareForGood(Fd file, uint64_t bytes) ABSL_LOCKS_EXCLUDED(changing_);

  /// Runs a reset, which closes all regions. Then it shares again, under their old numbers, the
  /// regions that graphs may refer to.
  absl::Status AcrossReset(absl::FunctionRef<absl::Status()> reset)
      ABSL_LOCKS_EXCLUDED(changing_, mutex_);

  /// Closes the regions that have been freed or evicted, unless a queued call names them.
  void Sweep() ABSL_LOCKS_EXCLUDED(changing_, mutex_);

 private:
  struct Entry {
    /// The first allocation. The others follow it, and have its size.
    Allocation first;
    std::vector<AllocationId> ids;
    /// 0 if the engine cannot open it.
    uint32_t region = 0;

    // `mutex_` guards the rest.
    bool captured = false;
    std::array<uint64_t, kLanes> tickets{};
    uint64_t last_use = 0;

    uint64_t piece_bytes() const { return first.end - first.begin; }
    uint64_t bytes() const { return ids.size() * piece_bytes(); }
    uint64_t piece_at(uint64_t index) const { return first.begin + index * piece_bytes(); }
  };
  using Entries = std::list<Entry>;

  struct Permanent {
    uint32_t region;
    Fd file;
    uint64_t bytes;
  };

  /// Returns what Resolve() does, if an entry serves.
  std::optional<uint64_t> Find(uint64_t address, uint64_t bytes, AllocationId id, Use use)
      ABSL_LOCKS_EXCLUDED(mutex_);
  /// An entry for the allocations that the buffer touches, which has no ids if it cannot be shared.
  absl::StatusOr<Entry> Survey(uint64_t address, uint64_t bytes) const;
  /// Shares the entry's allocations. Returns false if no region is available at present.
  absl::StatusOr<bool> Add(Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  /// Calls `share` with a free region number, and returns the number if the call succeeds.
  absl::StatusOr<uint32_t> WithNumber(absl::FunctionRef<absl::Status(uint32_t)> share)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  absl::Status Open(uint32_t region, const Entry& entry);
  bool Lives(const Entry& entry) const;
  bool EvictOne() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  /// From now on no call finds the entry.
  void Withdraw(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_, mutex_);
  void SweepNow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);

  Backend& backend_;
  Sharer& sharer_;
  const Board& board_;
  const Limits limits_;

  /// Held through every change and its RPCs. A call for a known allocation never takes it.
  absl::Mutex changing_ ABSL_ACQUIRED_BEFORE(mutex_);
  Entries entries_ ABSL_GUARDED_BY(changing_);
  /// Entries that no new call can find, but that queued calls may still use.
  Entries withdrawn_ ABSL_GUARDED_BY(changing_);
  std::vector<Permanent> permanent_ ABSL_GUARDED_BY(changing_);
  /// Regions that the engine is to close. Their numbers then go to the back of `free_`, so that a
  /// stale reference is more likely to be refused than to reach another buffer.
  std::vector<uint32_t> closing_ ABSL_GUARDED_BY(changing_);
  std::deque<uint32_t> free_ ABSL_GUARDED_BY(changing_);
  std::thread sweeper_;
  Notification stopping_;

  absl::Mutex mutex_;
  /// Each of `entries_`, under each of its ids.
  std::multimap<AllocationId, Entry*> index_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd::client
