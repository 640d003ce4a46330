#include "client/failure_inbox.h"

#include <utility>

#include "kernels/abi/atomics.h"
#include "kernels/host/failures.h"

namespace expertd::client {

std::optional<Failure> FailureInbox::Take(int lane) {
  const absl::MutexLock lock(&mutex_);
  Collect();
  std::optional<Numbered> earliest;
  for (int index = 0; index < kLanes; ++index) {
    if (lane != kAllLanes && lane != index) continue;
    const std::optional<Numbered> first = std::exchange(first_[index], std::nullopt);
    if (first && (!earliest || first->number < earliest->number)) earliest = first;
  }
  return earliest ? std::optional(earliest->failure) : std::nullopt;
}

std::optional<FailureInbox::Waiting> FailureInbox::Oldest() {
  // The board numbers its failures from 0 again after each reset.
  constexpr int kNumberBits = 40;
  const absl::MutexLock lock(&mutex_);
  Collect();
  std::optional<Waiting> oldest;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!first_[lane]) continue;
    const uint64_t number = first_[lane]->number + (clears_ << kNumberBits);
    if (!oldest || number < oldest->number) oldest = {number, lane};
  }
  return oldest;
}

void FailureInbox::Clear() {
  const absl::MutexLock lock(&mutex_);
  ++clears_;
  first_ = {};
  read_ = {};
}

// One lane's entry may be complete while the other lane still writes an earlier entry. So this
// reads every entry, but frees for the kernels only the entries before the first incomplete one.
void FailureInbox::Collect() {
  const uint64_t taken = LoadAcquire(board_.failures_taken);
  uint64_t end = taken;
  for (uint64_t number = taken; number < taken + Board::kFailures; ++number) {
    const std::optional<Failure> failure = ReadFailure(board_, number);
    if (!failure) continue;
    bool& read = read_[number % Board::kFailures];
    std::optional<Numbered>& first = first_[static_cast<uint32_t>(failure->lane) % kLanes];
    if (!read && !first) first = Numbered{number, *failure};
    read = number != end;
    if (!read) ++end;
  }
  if (end != taken) Replace(board_.failures_taken, taken, end);
}

}  // namespace expertd::client
