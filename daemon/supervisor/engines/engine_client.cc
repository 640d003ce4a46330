#include "daemon/supervisor/engines/engine_client.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd {

EngineClient::EngineClient(Fd socket, std::string name)
    : name_(std::move(name)), link_(std::move(socket)), reader_([this] { ReadReplies(); }) {}

EngineClient::~EngineClient() {
  link_.CloseReceiving();
  reader_.join();
}

absl::StatusOr<EngineClient::Answer> EngineClient::Call(wire::Request request,
                                                        std::span<const int> fds,
                                                        absl::Duration limit) {
  const absl::Time deadline = SteadyNow() + limit;
  Pending pending;
  {
    const absl::MutexLock lock(&mutex_);
    request.set_id(next_id_++);
    pending_[request.id()] = &pending;
  }
  const absl::Status sent = link_.Send(request, fds, deadline);

  const absl::MutexLock lock(&mutex_);
  while (sent.ok() && !ended_ && !pending.answer && SteadyNow() < deadline) {
    pending.changed.WaitFor(mutex_, deadline - SteadyNow());
  }
  pending_.erase(request.id());
  if (!pending.answer) {
    const bool late = !ended_ && (sent.ok() || absl::IsDeadlineExceeded(sent));
    if (!late) return absl::UnavailableError(absl::StrCat(name_, " has ended"));
    return absl::DeadlineExceededError(
        absl::StrCat(name_, " did not answer in ", absl::FormatDuration(limit)));
  }
  const wire::Reply& reply = pending.answer->reply;
  if (reply.code() != 0) {
    return absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message());
  }
  return *std::move(pending.answer);
}

std::vector<wire::LinkError> EngineClient::TakeLinkErrors() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(link_errors_, {});
}

void EngineClient::ReadReplies() {
  for (;;) {
    wire::Reply reply;
    absl::StatusOr<std::vector<Fd>> fds = link_.Receive(reply);
    const absl::MutexLock lock(&mutex_);
    if (!fds.ok()) {
      // An engine whose replies cannot be read is of no more use, if it still runs.
      link_.CloseSending();
      link_.CloseReceiving();
      ended_ = true;
      for (const auto& [id, pending] : pending_) pending->changed.SignalAll();
      return;
    }
    if (reply.has_link_error()) link_errors_.push_back(reply.link_error());
    const auto found = pending_.find(reply.id());
    if (found == pending_.end()) continue;
    found->second->answer = {std::move(reply), *std::move(fds)};
    found->second->changed.SignalAll();
  }
}

}  // namespace expertd
