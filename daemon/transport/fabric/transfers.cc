// The endpoint's data path, which the proxy thread calls.
#include <rdma/fi_rma.h>

#include "absl/strings/str_cat.h"
#include "daemon/transport/fabric/endpoint.h"
#include "daemon/transport/fabric/later.h"

namespace expertd::fabric {
namespace {

constexpr int kMaxInFlight = 64;
constexpr size_t kCompletionBatch = 128;

}  // namespace

size_t Endpoint::Post(int rank, std::span<const proxy::Write> writes) {
  Peer& peer = peers_[rank];
  const size_t count =
      std::min({writes.size(), unused_.size(), static_cast<size_t>(kMaxInFlight - peer.in_flight)});
  for (size_t index = 0; index < count; ++index) {
    const proxy::Write& write = writes[index];
    Operation* operation = unused_.back();
    operation->stage = shape_.tags_by_message ? Operation::kBeforeMessage : Operation::kLast;
    operation->peer = rank;
    operation->tag = write.tag;

    Region& region = regions_[write.from_area];
    const Target& target = peer.targets[write.to_area];
    const iovec from{region.base + write.from, write.bytes};
    const fi_rma_iov to{target.base + write.to, write.bytes, target.key};
    const fi_msg_rma message{&from, &region.descriptor, 1,        peer.address, &to,
                             1,     operation,          write.tag};
    const uint64_t flags = FI_COMPLETION | (index + 1 < count ? FI_MORE : 0) |
                           (shape_.tags_by_message ? FI_DELIVERY_COMPLETE : FI_REMOTE_CQ_DATA);
    const ssize_t result = fi_writemsg(endpoint_.get(), &message, flags);
    if (result == -FI_EAGAIN) return index;
    unused_.pop_back();
    ++peer.in_flight;
    if (result != 0) {
      Fail(operation, library_.strerror(static_cast<int>(-result)));
      return index + 1;
    }
  }
  return count;
}

void Endpoint::Poll(proxy::Events& events) {
  fi_cq_data_entry entries[kCompletionBatch];
  const ssize_t count = fi_cq_read(completions_.get(), entries, kCompletionBatch);
  for (ssize_t index = 0; index < count; ++index) OnCompletion(entries[index], events);
  if (count == -FI_EAVAIL) {
    OnError();
  } else if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR) {
    failures_.push_back({-1, library_.strerror(static_cast<int>(-count))});
  }
  if (!messages_.empty()) PostMessages();
  std::ranges::move(failures_, std::back_inserter(events.failures));
  failures_.clear();
}

void Endpoint::OnCompletion(const fi_cq_data_entry& entry, proxy::Events& events) {
  auto* operation = static_cast<Operation*>(entry.op_context);
  if ((entry.flags & FI_REMOTE_WRITE) != 0 || operation == nullptr) {
    if ((entry.flags & FI_REMOTE_CQ_DATA) != 0) {
      events.tags.push_back(static_cast<uint32_t>(entry.data));
    }
  } else if (operation->stage == Operation::kLast) {
    Release(operation);
  } else {
    if (operation->stage == Operation::kReceive && (entry.flags & FI_REMOTE_CQ_DATA) != 0) {
      events.tags.push_back(static_cast<uint32_t>(entry.data));
    }
    messages_.push_back(operation);
  }
}

void Endpoint::OnError() {
  Grown<fi_cq_err_entry> grown;
  fi_cq_err_entry& error = grown.known;
  if (fi_cq_readerr(completions_.get(), &error, 0) != 1) return;
  if (error.op_context == nullptr) {
    // This error is about a peer's write, and names no peer. Sockets give one whenever a peer dies.
    if (!provider_.uses_sockets() && std::exchange(stray_error_, error.err) != error.err) {
      news_.push_back(
          absl::StrCat("a peer's write failed: ", library_.strerror(std::abs(error.err))));
    }
    return;
  }
  auto* operation = static_cast<Operation*>(error.op_context);
  if (operation->stage == Operation::kReceive) return messages_.push_back(operation);
  Fail(operation, absl::StrCat("a write failed: ", library_.strerror(std::abs(error.err))));
}

void Endpoint::Fail(Operation* operation, const std::string& cause) {
  failures_.push_back({operation->peer, cause});
  if (operation->stage != Operation::kReceive) Release(operation);
}

void Endpoint::Release(Operation* operation) {
  --peers_[operation->peer].in_flight;
  unused_.push_back(operation);
}

/// The messages are empty, as CXI pins the buffer of each receive.
void Endpoint::PostMessages() {
  std::erase_if(messages_, [&](Operation* operation) {
    ssize_t result = 0;
    if (operation->stage == Operation::kReceive) {
      result = fi_recv(endpoint_.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, operation);
    } else {
      operation->stage = Operation::kLast;
      const fi_addr_t address = peers_[operation->peer].address;
      result =
          fi_senddata(endpoint_.get(), nullptr, 0, nullptr, operation->tag, address, operation);
    }
    if (result == -FI_EAGAIN) return false;
    if (result != 0) Fail(operation, library_.strerror(static_cast<int>(-result)));
    return true;
  });
}

bool Endpoint::PrepareToSleep() {
  fid* queue = &completions_->fid;
  return failures_.empty() && (fd_ < 0 || fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN);
}

}  // namespace expertd::fabric
