// Deadlines for gRPC calls that setting the clock does not change.
#pragma once

#include <grpc/support/time.h>
#include <grpcpp/client_context.h>

#include <atomic>
#include <set>
#include <thread>

#include "base/clock.h"

namespace expertd {

/// A deadline in gRPC's terms, so long from now on the steady clock.
inline gpr_timespec GrpcDeadline(absl::Duration limit) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(absl::ToInt64Microseconds(limit), GPR_TIMESPAN));
}

/// Cancels calls that outlast their deadlines. gRPC's timers sleep on the wall clock whatever clock
/// a deadline names, so after a step back none of them fires until the step is made up for.
class CallWatch {
 public:
  /// Sets the deadline of one call, and enforces it for as long as this object lasts.
  class Limit {
   public:
    Limit(CallWatch& watch, grpc::ClientContext& context, absl::Duration limit)
        : watch_(watch), context_(context), due_(SteadyNow() + limit + kHeadStart) {
      context.set_deadline(GrpcDeadline(limit));
      const absl::MutexLock lock(&watch_.mutex_);
      watch_.limits_.insert(this);
      if (due_ >= watch_.wake_) return;
      watch_.wake_ = due_;
      watch_.changed_.SignalAll();
    }
    Limit(const Limit&) = delete;
    Limit& operator=(const Limit&) = delete;
    ~Limit() {
      const absl::MutexLock lock(&watch_.mutex_);
      watch_.limits_.erase(this);
    }

    /// The call's status, with DEADLINE_EXCEEDED in place of the watch's own cancellation.
    grpc::Status Amend(const grpc::Status& status) const {
      if (!passed_ || status.error_code() != grpc::CANCELLED) return status;
      return {grpc::DEADLINE_EXCEEDED, "Deadline Exceeded"};
    }

   private:
    friend class CallWatch;

    /// gRPC's own timer comes first, if it works.
    static constexpr absl::Duration kHeadStart = absl::Milliseconds(50);

    CallWatch& watch_;
    grpc::ClientContext& context_;
    const absl::Time due_;
    std::atomic<bool> passed_ = false;
  };

  CallWatch() : thread_([this] { Run(); }) {}
  ~CallWatch() {
    {
      const absl::MutexLock lock(&mutex_);
      closed_ = true;
      changed_.SignalAll();
    }
    thread_.join();
  }

 private:
  void Run() {
    const absl::MutexLock lock(&mutex_);
    while (!closed_) {
      if (const absl::Time now = SteadyNow(); now < wake_) {
        changed_.WaitFor(mutex_, wake_ - now);
      } else {
        CancelOverdue(now);
      }
    }
  }

  void CancelOverdue(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    wake_ = absl::InfiniteFuture();
    for (Limit* limit : limits_) {
      if (limit->due_ > now) {
        wake_ = std::min(wake_, limit->due_);
      } else if (!limit->passed_.exchange(true)) {
        limit->context_.TryCancel();
      }
    }
  }

  absl::Mutex mutex_;
  Condition changed_;
  std::set<Limit*> limits_ ABSL_GUARDED_BY(mutex_);
  /// It stays when its call ends, so that a run of calls wakes the thread only once.
  absl::Time wake_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace expertd
