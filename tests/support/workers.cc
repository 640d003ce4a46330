#include "tests/support/workers.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <exception>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/process.h"
#include "tests/support/report.h"

namespace expertd::test {
namespace {

struct Child {
  pid_t pid = -1;
  Report report;
  std::optional<absl::Status> end;
};

[[noreturn]] void RunChild(Worker worker, const std::function<void(Worker&)>& body,
                           const Report& report) {
  report.Capture();
  try {
    body(worker);
  } catch (const std::exception& exception) {
    ADD_FAILURE() << "threw " << exception.what();
  }
  std::fflush(nullptr);
  // The parent's objects, such as its daemon, are not this process's to destroy.
  _exit(0);
}

/// Returns whether all children have ended by the deadline.
bool AwaitChildren(std::span<Child> children, std::span<Worker::Progress> progress,
                   absl::Time deadline) {
  while (true) {
    bool all = true;
    for (size_t rank = 0; rank < children.size(); ++rank) {
      Child& child = children[rank];
      if (!child.end) child.end = Reap(child.pid);
      progress[rank].ended = child.end.has_value();
      all = all && child.end.has_value();
    }
    if (all || absl::Now() > deadline) return all;
    absl::SleepFor(absl::Milliseconds(5));
  }
}

void Conclude(int rank, const Child& child, bool may_kill) {
  child.report.Replay(absl::StrCat("worker ", rank, ": "));
  if (child.end) {
    if (!child.end->ok()) ADD_FAILURE() << "worker " << rank << " " << child.end->message();
    return;
  }
  ADD_FAILURE() << "worker " << rank << " (pid " << child.pid << ") hangs, and is "
                << (may_kill ? "killed" : "left running");
  if (!may_kill) return;
  kill(child.pid, SIGKILL);
  Reap(child.pid, absl::Seconds(10));
}

}  // namespace

bool Worker::Meet() {
  const uint64_t meeting = ++progress_[rank_].meetings;
  return std::ranges::count_if(progress_, [&](const Progress& other) {
           while (other.meetings < meeting && !other.ended && !overdue()) {
             absl::SleepFor(absl::Milliseconds(1));
           }
           return other.meetings >= meeting;
         }) == ranks();
}

bool Worker::overdue() const { return absl::Now() > deadline_; }

void RunWorkers(int ranks, const std::function<void(Worker&)>& body, const WorkerOptions& options) {
  const size_t bytes = ranks * sizeof(Worker::Progress);
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  const absl::Cleanup unmap = [&] { munmap(shared, bytes); };
  const std::span progress(static_cast<Worker::Progress*>(shared), ranks);
  const absl::Time deadline = absl::Now() + options.time_limit;

  std::fflush(nullptr);
  std::vector<Child> children(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Child& child = children[rank];
    child.pid = fork();
    if (child.pid < 0) child.end = absl::ErrnoToStatus(errno, "was not forked");
    if (child.pid != 0) continue;
    if (options.may_kill) prctl(PR_SET_PDEATHSIG, SIGKILL);
    RunChild(Worker(rank, progress, deadline), body, child.report);
  }

  if (!AwaitChildren(children, progress, deadline)) {
    ADD_FAILURE() << "the workers took more than " << options.time_limit;
    AwaitChildren(children, progress, deadline + options.grace);
  }
  for (int rank = 0; rank < ranks; ++rank) Conclude(rank, children[rank], options.may_kill);
}

}  // namespace expertd::test
