#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/fd.h"
#include "base/status.h"

namespace expertd {

using SharedFds = std::vector<std::shared_ptr<const Fd>>;

std::vector<int> Numbers(const SharedFds& fds);

/// One member's tokens for the fd socket.
class FdTokens {
 public:
  /// Deposits that are kept; a new one pushes the oldest out.
  static constexpr size_t kMaxDeposits = 16;

  /// A token for which the fd socket gives `fds`, once.
  absl::StatusOr<std::string> Offer(SharedFds fds) ABSL_LOCKS_EXCLUDED(mutex_);
  /// A token against which the fd socket takes one message of descriptors.
  absl::StatusOr<std::string> Expect() ABSL_LOCKS_EXCLUDED(mutex_);

  /// Serves a request that came with `sent`, and returns the descriptors for the reply. Returns
  /// nothing, and leaves `sent` alone, unless the token is an unused one of this member's.
  std::optional<absl::StatusOr<SharedFds>> Redeem(std::string_view token, std::vector<Fd>& sent)
      ABSL_LOCKS_EXCLUDED(mutex_);

  /// The descriptors that came with `token`, once. There is at least one.
  absl::StatusOr<std::vector<Fd>> Take(std::string_view token) ABSL_LOCKS_EXCLUDED(mutex_);

  void Clear() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Deposit {
    std::string token;
    std::vector<Fd> fds;
  };

  absl::Mutex mutex_;
  std::string offer_token_ ABSL_GUARDED_BY(mutex_);
  SharedFds offer_ ABSL_GUARDED_BY(mutex_);
  std::list<Deposit> deposits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
