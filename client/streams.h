#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "kernels/host/backend.h"

namespace expertd::client {

/// What the client needs of a device's streams besides launching kernels. This base class serves
/// the CPU, where every call is synchronous. Any thread may call any method.
class Streams {
 public:
  using Event = std::shared_ptr<void>;

  /// The arguments are those of Backend::Open().
  static absl::StatusOr<std::shared_ptr<Streams>> Open(BackendKind kind, std::string_view device);

  virtual ~Streams() = default;

  virtual absl::StatusOr<Event> CreateEvent() { return Event(); }
  virtual absl::Status Record(const Event& /*event*/, Stream /*stream*/) {
    return absl::OkStatus();
  }
  /// Makes `stream` wait for what was in front of the event when it was last recorded.
  virtual absl::Status Await(Stream /*stream*/, const Event& /*event*/) { return absl::OkStatus(); }
  /// Names the capture that the stream is in, if it is in one.
  virtual std::optional<uint64_t> CaptureOf(Stream /*stream*/) { return std::nullopt; }
  bool IsCaptured(Stream stream) { return CaptureOf(stream).has_value(); }
  virtual absl::StatusOr<bool> IsIdle(Stream /*stream*/) { return true; }
  virtual absl::Status AwaitDevice() { return absl::OkStatus(); }
  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream);
  /// Runs `work`, which may map and pin memory although some thread is capturing a graph.
  virtual void BesideCaptures(absl::FunctionRef<void()> work) { work(); }
};

}  // namespace expertd::client
