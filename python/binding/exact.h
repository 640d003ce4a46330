#pragma once

#include <exception>
#include <vector>

#include "python/binding/call.h"

namespace expertd::binding {

/// A dispatch that trades its counts first. Unless it is ended, its lane stays in step all the
/// same.
class Exact {
 public:
  /// Runs `meanwhile` once the count is queued, and then waits for the counts. End() throws what
  /// that has thrown.
  template <class Meanwhile>
  Exact(const Call& call, expertd_dispatch_args args, int local_experts, Meanwhile meanwhile)
      : member_(call.member),
        lane_(call.launch.lane),
        stream_(call.launch.stream),
        expert_counts_(local_experts) {
    args.launch = call.launch;
    member_.Queue([&] { return expertd_begin_exact(member_.group, &args); });
    try {
      meanwhile();
    } catch (const Raised& raised) {
      if (!raised.Is(PyExc_Exception)) Interrupted(raised);
      postponed_ = std::current_exception();
    } catch (const Failure&) {
      postponed_ = std::current_exception();
    }
    constexpr int64_t kWaitUs = std::chrono::microseconds(kSignalCheck).count();
    const auto await = [this] {
      return expertd_await_counts(member_.group, lane_, kWaitUs, &counts, expert_counts_.data());
    };
    for (Succeed(WithoutGil(await)); counts.landed == 0; Succeed(WithoutGil(await))) {
      if (PyErr_CheckSignals() != 0) Interrupted(Raised());
    }
  }

  Object ExpertCounts() const {
    return Object::Own(PySequence_List(ToPython(std::span(expert_counts_)).get()));
  }

  /// Runs `prepare`, which allocates the outputs and enters them in `args`, and then the dispatch.
  /// All ranks wait for this host's way from the counts to the launch.
  template <class Prepare>
  void End(const expertd_dispatch_args& args, Prepare prepare) {
    try {
      if (postponed_) std::rethrow_exception(postponed_);
      prepare();
    } catch (const Raised& raised) {
      // Ctrl-C must not wait for the peers to be in step.
      if (!raised.Is(PyExc_Exception)) Interrupted(raised);
      GiveUp();
      throw;
    } catch (const Failure&) {
      GiveUp();
      throw;
    }
    try {
      member_.Queue([&] { return expertd_end_exact(member_.group, lane_, &args); });
      Succeed(expertd_check_lane(member_.group, lane_));
    } catch (const Failure&) {
      ForgetFailures();
      throw;
    }
  }

  /// For a caller that makes its dispatch in a call of its own.
  void EndWithoutDispatch() {
    try {
      Succeed(expertd_check_lane(member_.group, lane_));
    } catch (const Failure&) {
      // On a GPU the failure may be that of an earlier call, on this rank alone.
      GiveUp();
      throw;
    }
  }

  expertd_counts counts{};

 private:
  [[noreturn]] void Interrupted(const Raised& raised) {
    member_.Abandon();
    throw Raised(raised);
  }

  void GiveUp() {
    member_.Queue([this] {
      expertd_end_exact(member_.group, lane_, nullptr);
      return EXPERTD_OK;
    });
    ForgetFailures();
  }

  /// A call that raises has had its say, and its later commands must not be reported again.
  void ForgetFailures() {
    try {
      member_.Quiet(stream_, lane_);
    } catch (const Failure&) {
      return;
    }
  }

  Member& member_;
  const int lane_;
  void* const stream_;
  std::vector<int32_t> expert_counts_;
  std::exception_ptr postponed_;
};

}  // namespace expertd::binding
