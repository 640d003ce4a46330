#include "client/daemon_caller.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "proto/call_watch.h"

namespace expertd::client {
namespace {

/// A group's timeout may be far shorter than a busy supervisor takes to answer, or to restart.
constexpr absl::Duration kLeastTimeout = absl::Seconds(2);
constexpr absl::Duration kProbePause = absl::Milliseconds(500);
/// A longer gap between two polls means that the worker itself was stopped, and is not counted as
/// the daemon's silence.
constexpr absl::Duration kLongestLook = absl::Milliseconds(250);
/// How long an interrupted rank tries to tell the daemon that it leaves.
constexpr absl::Duration kHurriedLeave = absl::Milliseconds(400);
/// For this long after an answer, the connection counts as live. No supervisor restarts faster.
constexpr absl::Duration kFreshAnswer = absl::Milliseconds(10);

/// A call that shows only whether the daemon answers. A refusal is an answer too.
class Probe {
 public:
  Probe(DaemonCaller::Stub& stub, grpc::CompletionQueue& queue)
      : call_(stub.AsyncGetSizes(&context_, v1::GetSizesRequest(), &queue)) {
    call_->Finish(&response_, &status_, this);
  }
  void Cancel() { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  v1::GetSizesResponse response_;
  grpc::Status status_;
  const std::unique_ptr<grpc::ClientAsyncResponseReader<v1::GetSizesResponse>> call_;
};

}  // namespace

void DaemonCaller::set_timeout(absl::Duration timeout) {
  timeout_ = std::max(timeout, kLeastTimeout);
}

absl::Status DaemonCaller::Greet(const Wait& wait) {
  if (channel_.connected() && SteadyNow() - absl::FromUnixNanos(answered_) < kFreshAnswer) {
    return absl::OkStatus();
  }
  Wait greeting = wait;
  if (wait.kind == Kind::kLaunch) greeting.kind = Kind::kUsual;
  absl::Status status =
      CallThroughRestarts(&Stub::AsyncGetSizes, v1::GetSizesRequest(), greeting).status();
  const bool unanswered =
      absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) || absl::IsCancelled(status);
  if (unanswered) return status;
  answered_ = absl::ToUnixNanos(SteadyNow());
  return absl::OkStatus();
}

FdPatience DaemonCaller::PatienceFromNow() const {
  return [this, wait = Wait{}] {
    return SteadyNow() - wait.start < timeout_ ? CheckWanted(wait) : NoAnswer(timeout_);
  };
}

absl::Status DaemonCaller::Await(Stub& stub, grpc::CompletionQueue& queue,
                                 grpc::ClientContext& context, const Wait& wait) const {
  const bool persists = wait.kind == Kind::kLaunch;
  absl::Status given_up;
  std::optional<Probe> probe;
  absl::Duration silence;
  absl::Time looked = SteadyNow();
  void* tag = nullptr;
  bool ok = false;
  while (tag != &context) {
    if (queue.AsyncNext(&tag, &ok, GrpcDeadline(kCancelCheck)) == queue.GOT_EVENT) {
      if (tag != &context) probe.reset();
      silence = absl::ZeroDuration();
      continue;
    }
    const absl::Time now = SteadyNow();
    silence += std::min(now - std::exchange(looked, now), kLongestLook);
    if (!given_up.ok()) continue;
    if (!persists)
      given_up = silence < kProbePause + timeout_ ? CheckWanted(wait) : NoAnswer(timeout_);
    if (now - wait.start > wait.limit) given_up.Update(NoAnswer(wait.limit));
    if (!given_up.ok()) {
      context.TryCancel();
    } else if (!persists && !probe && silence >= kProbePause) {
      probe.emplace(stub, queue);
    }
  }
  if (probe) probe->Cancel();
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) continue;
  return given_up;
}

absl::StatusOr<DaemonCaller::Channel> DaemonCaller::Connect(const Wait& wait) {
  const absl::Time deadline = SteadyNow() + timeout_;
  for (;; absl::SleepFor(kCancelCheck)) {
    EXPERTD_RETURN_IF_ERROR(CheckWanted(wait));
    absl::StatusOr<Channel> channel = channel_.Get();
    if (!absl::IsUnavailable(channel.status())) return channel;
    if (!engine_lives_ || !engine_lives_()) return Explain(channel.status());
    if (SteadyNow() >= deadline) {
      return absl::UnavailableError(
          absl::StrFormat("the supervisor at %s has ended, and no other has come in %s", socket_,
                          absl::FormatDuration(timeout_)));
    }
  }
}

absl::Status DaemonCaller::CheckWanted(const Wait& wait) const {
  const bool unwanted = wait.kind == Kind::kLeave
                            ? interruption_.by_program() && SteadyNow() - wait.start > kHurriedLeave
                            : interruption_.raised();
  if (!unwanted) return absl::OkStatus();
  return absl::CancelledError("the call is cancelled: this rank is leaving, or was interrupted");
}

absl::Status DaemonCaller::NoAnswer(absl::Duration limit) const {
  return absl::DeadlineExceededError(absl::StrFormat("the daemon at %s did not answer in %s",
                                                     socket_, absl::FormatDuration(limit)));
}

absl::Status DaemonCaller::Explain(const absl::Status& status) const {
  if (!absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(
      absl::StrFormat("the daemon at %s cannot serve this rank: %s", socket_, status.message()));
}

}  // namespace expertd::client
