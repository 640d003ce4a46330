#include "cli/bench/team.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <numeric>

#include "base/status.h"
#include "kernels/abi/limits.h"

namespace expertd::cli {

struct Team::Shared {
  /// Meetings that have ended.
  std::atomic<uint32_t> meetings;
  std::atomic<int> arrived;
  /// Changes whenever a sleeper has something to look at. It is a bare futex because
  /// std::atomic::wait does not reach across processes.
  std::atomic<uint32_t> news;
  std::atomic<bool> interrupted;
  /// `interrupted`, as the last rank to reach the last meeting saw it.
  std::atomic<bool> stopping;
  std::atomic<absl::StatusCode> failure;
  std::array<char, 4096> message;
  /// By the meeting's parity: a fast rank writes its next value while a slow one still reads.
  std::array<std::array<double, kMaxRanks>, 2> values;

  void WakeAll() {
    ++news;
    syscall(SYS_futex, &news, FUTEX_WAKE, INT_MAX);
  }
};

absl::StatusOr<Team> Team::Create(int ranks) {
  void* memory =
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map memory for the workers");
  return Team({new (memory) Shared{}, [](Shared* shared) { munmap(shared, sizeof(Shared)); }},
              ranks);
}

absl::Status Team::Meet() const {
  Shared& shared = *shared_;
  const uint32_t meeting = shared.meetings;
  if (++shared.arrived == ranks_) {
    shared.arrived = 0;
    shared.stopping = shared.interrupted.load();
    ++shared.meetings;
    shared.WakeAll();
  }
  // The parent calls Fail() for a worker that dies, so this wait needs no deadline.
  for (uint32_t news = shared.news; shared.meetings == meeting; news = shared.news) {
    if (shared.failure != absl::StatusCode::kOk) return absl::AbortedError("another rank failed");
    syscall(SYS_futex, &shared.news, FUTEX_WAIT, news, nullptr);
  }
  return shared.stopping ? absl::CancelledError("interrupted") : absl::OkStatus();
}

absl::StatusOr<std::span<const double>> Team::Gather(int rank, double value) const {
  auto& values = shared_->values[shared_->meetings % 2];
  values[rank] = value;
  EXPERTD_RETURN_IF_ERROR(Meet());
  return std::span<const double>(values).first(ranks_);
}

absl::StatusOr<double> Team::Max(int rank, double value) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto values, Gather(rank, value));
  return std::ranges::max(values);
}

absl::StatusOr<double> Team::Sum(int rank, double value) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto values, Gather(rank, value));
  return std::accumulate(values.begin(), values.end(), 0.0);
}

void Team::Interrupt() const { shared_->interrupted = true; }

void Team::Fail(const absl::Status& status) const {
  auto none = absl::StatusCode::kOk;
  if (shared_->failure.compare_exchange_strong(none, status.code())) {
    status.message().copy(shared_->message.data(), shared_->message.size() - 1);
  }
  shared_->WakeAll();
}

absl::StatusCode Team::failure_code() const { return shared_->failure; }

absl::Status Team::failure() const { return {shared_->failure, shared_->message.data()}; }

}  // namespace expertd::cli
