#pragma once

#include <map>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/common/engine.pb.h"
#include "daemon/common/link.h"

namespace expertd {

/// The supervisor's end of an engine's link. Any number of threads may have calls under way.
class EngineClient {
 public:
  struct Answer {
    wire::Reply reply;
    std::vector<Fd> fds;
  };

  /// `name` is for errors, as in "the engine of rank 2".
  EngineClient(Fd socket, std::string name);
  ~EngineClient();

  /// Sends a request and returns the reply, or the error that it carries. UNAVAILABLE once the
  /// engine is gone. `limit` covers the sending too. A request that times out may still take
  /// effect.
  absl::StatusOr<Answer> Call(wire::Request request, std::span<const int> fds = {},
                              absl::Duration limit = absl::InfiniteDuration())
      ABSL_LOCKS_EXCLUDED(mutex_);

  /// What the engine has reported since the last call.
  std::vector<wire::LinkError> TakeLinkErrors() ABSL_LOCKS_EXCLUDED(mutex_);

  /// Tells the engine to end. Calls under way still get their replies.
  void Close() { link_.CloseSending(); }

 private:
  struct Pending {
    std::optional<Answer> answer;
    Condition changed;
  };

  void ReadReplies() ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string name_;
  Link link_;
  absl::Mutex mutex_;
  /// Seeded from the clock, as an adopted engine may still answer an earlier supervisor's ids.
  uint64_t next_id_ ABSL_GUARDED_BY(mutex_) = absl::ToUnixNanos(SteadyNow());
  std::vector<wire::LinkError> link_errors_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Pending*> pending_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread reader_;
};

}  // namespace expertd
