#pragma once

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "kernels/host/backend.h"

namespace expertd::client {

/// What the client needs of a device's streams beside launching on them. The class itself serves
/// the CPU, where every call has ended when it returns. Any thread may call any method.
class Streams {
 public:
  using Event = std::shared_ptr<void>;

  /// The arguments are those of Backend::Open().
  static absl::StatusOr<std::shared_ptr<Streams>> Open(BackendKind kind, std::string_view device);

  virtual ~Streams() = default;

  virtual absl::StatusOr<Event> CreateEvent() { return Event(); }
  /// Makes `stream` wait for all that is queued on `other`, by way of `event`.
  virtual absl::Status Wait(Stream /*stream*/, Stream /*other*/, const Event& /*event*/) {
    return absl::OkStatus();
  }
  virtual bool IsCaptured(Stream /*stream*/) { return false; }
  virtual absl::StatusOr<bool> IsIdle(Stream /*stream*/) { return true; }
  virtual absl::Status AwaitDevice() { return absl::OkStatus(); }
  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream);
  /// Host memory that kernels can write to at the same address.
  virtual absl::StatusOr<Mapping> AllocateOnHost(uint64_t bytes);
  /// Runs `work`, which may map and pin memory although some thread is capturing a graph.
  virtual void BesideCaptures(absl::FunctionRef<void()> work) { work(); }
};

}  // namespace expertd::client
