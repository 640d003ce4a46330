#include "kernels/cpu/abandon_watch.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <ctime>

#include "kernels/protocol/abandon.h"

namespace expertd::cpu {
namespace {

constexpr uint64_t kIntervalNs = kLeaveNs / 4;

/// The word to watch while the thread serves, and where the thread jumps once the word is set.
thread_local std::atomic<const uint64_t*> watched = nullptr;
thread_local sigjmp_buf way_out;

void LeaveIfAbandoned(int) {
  const uint64_t* word = watched;
  if (word != nullptr && LoadRelaxed(*word) != 0) siglongjmp(way_out, 1);
}

}  // namespace

// These are raw system calls, since an older C library keeps its timers in a library of their own.
AbandonWatch::AbandonWatch(const uint64_t& abandoned) : abandoned_(abandoned) {
  struct sigaction action {};
  action.sa_handler = LeaveIfAbandoned;
  // The handler may jump out and never return, so its signal must not be blocked while it runs.
  action.sa_flags = SA_RESTART | SA_NODEFER;
  sigaction(SIGRTMIN, &action, nullptr);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGRTMIN);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = SIGRTMIN;
  event._sigev_un._tid = static_cast<pid_t>(syscall(SYS_gettid));
  if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer_) != 0) timer_ = -1;
}

AbandonWatch::~AbandonWatch() {
  if (timer_ >= 0) syscall(SYS_timer_delete, timer_);
}

void AbandonWatch::Run(absl::FunctionRef<void()> serve) {
  if (sigsetjmp(way_out, 0) == 0) {
    watched = &abandoned_;
    SetInterval(kIntervalNs);
    serve();
  }
  watched = nullptr;
  SetInterval(0);
}

void AbandonWatch::SetInterval(uint64_t ns) const {
  const timespec interval{.tv_nsec = static_cast<int64_t>(ns)};
  const itimerspec setting{.it_interval = interval, .it_value = interval};
  if (timer_ >= 0) syscall(SYS_timer_settime, timer_, 0, &setting, nullptr);
}

}  // namespace expertd::cpu
