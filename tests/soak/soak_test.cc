// Random operations without end, each one checked, in groups that run side by side.
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "reference/hash.h"
#include "tests/soak/census.h"
#include "tests/soak/footprint.h"
#include "tests/soak/pool.h"
#include "tests/soak/settings.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

/// Memory is measured after this part of the run, and at its end.
constexpr double kWarmUp = 0.1;
/// By then every pool has been full for a while. CUDA keeps the memory of the most graphs that
/// have been alive at once.
constexpr int kFewestTurns = 2 * Pool::kCases;

/// Objects that forked workers share. They are never destroyed.
template <class T>
std::shared_ptr<T[]> MakeShared(size_t count) {
  const size_t bytes = count * sizeof(T);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  std::uninitialized_value_construct_n(static_cast<T*>(memory), count);
  return {static_cast<T*>(memory), [bytes](T* objects) { munmap(objects, bytes); }};
}

struct Progress {
  Census census;
  std::atomic<bool> failed;
};

/// One worker's part.
class Soaker {
 public:
  Soaker(const SoakSettings& settings, Progress& progress, std::atomic<int64_t>& last_turn,
         Checker& checker, uint64_t seed)
      : settings_(settings),
        progress_(progress),
        last_turn_(last_turn),
        rank_(checker.rank()),
        pool_(checker, seed) {}

  /// Takes turns until `part` of the run is done, and then frees all cases.
  ///
  /// The ranks of a group must stop together. Rank 0 names the last turn before it starts that
  /// turn, which no other rank can end without it.
  absl::Status RunUntil(double part) {
    const int64_t first = turn_ + 1;
    while (last_turn_ < first || turn_ < last_turn_) {
      ++turn_;
      if (rank_.id() == 0 && Reached(part)) last_turn_ = turn_;
      EXPERTD_RETURN_IF_ERROR(TakeTurn());
    }
    pool_.Clear();
    return absl::OkStatus();
  }

  absl::Duration elapsed() const { return absl::Now() - start_; }

 private:
  bool Reached(double part) const {
    if (progress_.failed || elapsed() >= settings_.time) return true;
    if (turn_ < kFewestTurns) return false;
    if (elapsed() >= part * settings_.time) return true;
    return settings_.operations != 0 && static_cast<double>(progress_.census.operations()) >=
                                            part * static_cast<double>(settings_.operations);
  }

  absl::Status TakeTurn() {
    EXPERTD_ASSIGN_OR_RETURN(const Case* proven, pool_.Renew());
    EXPERTD_ASSIGN_OR_RETURN(const int operations, pool_.Replay(settings_.replays));
    if (rank_.id() != 0) return absl::OkStatus();
    progress_.census.Add(*proven, rank_.group().info().slot_bytes);
    progress_.census.AddReplayed(operations);
    return absl::OkStatus();
  }

  const SoakSettings& settings_;
  Progress& progress_;
  std::atomic<int64_t>& last_turn_;
  Rank& rank_;
  Pool pool_;
  const absl::Time start_ = absl::Now();
  int64_t turn_ = 0;
};

/// Provides the kinds of memory that cases use, and makes the private one resident, so that none
/// grows when a rare case reaches further into it.
absl::Status TouchMemory(Rank& rank) {
  EXPERTD_RETURN_IF_ERROR(rank.Take(Memory::kHeap, 0).status());
  EXPERTD_RETURN_IF_ERROR(rank.Take(Memory::kSharedFd, 0).status());
  const uint64_t bytes = rank.group().info().heap_bytes - 1;
  EXPERTD_ASSIGN_OR_RETURN(const Mapping all, rank.Take(Memory::kOutside, bytes));
  EXPERTD_RETURN_IF_ERROR(rank.device().Fill(all.get(), kPoison, bytes, rank.stream()));
  return rank.Quiet();
}

struct Mark {
  int64_t operations;
  Footprint footprint;
};

/// Waits for all workers, of which the first measures.
std::optional<Mark> Measure(Rank& rank, const Census& census) {
  malloc_trim(0);
  std::optional<Mark> mark;
  if (rank.worker().Meet() && rank.worker().rank() == 0) {
    const absl::StatusOr<Footprint> measured = MeasureFootprint(rank.mode().cuda());
    EXPECT_OK(measured);
    if (measured.ok()) mark = {census.operations(), *measured};
  }
  rank.worker().Meet();
  return mark;
}

void Conclude(const SoakSettings& settings, const Census& census, absl::Duration elapsed,
              int workers, const Mark& early, const Mark& late) {
  std::cout << absl::StrFormat("%d operations in %.1f s, in %d groups, with seed %d\n",
                               census.operations(), absl::ToDoubleSeconds(elapsed),
                               settings.groups.size(), settings.seed)
            << census.Describe() << "memory after " << early.operations
            << " operations, then at the end:\n"
            << DescribeGrowth(early.footprint, late.footprint) << std::flush;
  EXPECT_GE(census.operations(), settings.operations) << "the time ran out";
  EXPECT_GT(std::ssize(late.footprint.processes), 2 * workers) << "not every process was measured";
  EXPECT_OK(CheckFlat(early.footprint, late.footprint));
}

void Soak(Rank& rank, int group, const SoakSettings& settings, Progress& progress,
          std::atomic<int64_t>& last_turn) {
  const int workers = rank.worker().ranks();
  if (rank.mode().cuda()) {
    ASSERT_LE(workers * kLanes * rank.group().info().sms, rank.device().max_sms())
        << "the lanes of all ranks must fit on the GPU at once";
  }
  ASSERT_OK(TouchMemory(rank));
  ASSERT_OK_AND_ASSIGN(Checker checker,
                       Checker::Create(rank, reference::Hash({settings.seed, group, rank.id()})));
  ASSERT_TRUE(rank.worker().Meet());

  Soaker soaker(settings, progress, last_turn, checker, reference::Hash({settings.seed, group}));
  const auto run_until = [&](double part) {
    const absl::Status status = soaker.RunUntil(part);
    EXPECT_OK(status) << "on rank " << rank.id() << " of group " << group;
    if (!status.ok()) progress.failed = true;
    return Measure(rank, progress.census);
  };
  const std::optional<Mark> early = run_until(kWarmUp);
  if (progress.failed) return;
  const std::optional<Mark> late = run_until(1);
  if (progress.failed || rank.worker().rank() != 0) return;
  ASSERT_TRUE(early && late) << "a worker has ended";
  Conclude(settings, progress.census, soaker.elapsed(), workers, *early, *late);
}

void RunSoak(expertd_backend backend) {
  ASSERT_OK_AND_ASSIGN(const SoakSettings settings, SoakSettings::FromEnvironment(backend));
  // libfabric sizes a ring of completions by this. Its default makes one that takes minutes to
  // become resident, which looks like a leak.
  setenv("FI_UNIVERSE_SIZE", "16", /*overwrite=*/0);
  const auto progress = MakeShared<Progress>(1);
  const auto last_turns = MakeShared<std::atomic<int64_t>>(settings.groups.size());
  ASSERT_TRUE(progress && last_turns);
  RunSideBySide(
      settings.mode, settings.groups, settings.time + WorkerOptions().time_limit,
      [&](Rank& rank, int group) { Soak(rank, group, settings, progress[0], last_turns[group]); });
}

TEST(Soak, cpu) { RunSoak(EXPERTD_BACKEND_CPU); }

TEST(Soak, cuda) { RunSoak(EXPERTD_BACKEND_CUDA); }

}  // namespace
}  // namespace expertd::test
