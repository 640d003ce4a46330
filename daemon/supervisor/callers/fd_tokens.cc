#include "daemon/supervisor/callers/fd_tokens.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "daemon/common/secret.h"
#include "kernels/abi/limits.h"

namespace expertd {

std::vector<int> Numbers(const SharedFds& fds) {
  std::vector<int> numbers;
  numbers.reserve(fds.size());
  for (const auto& fd : fds) numbers.push_back(fd->get());
  return numbers;
}

absl::StatusOr<std::string> FdTokens::Offer(SharedFds fds) {
  const absl::MutexLock lock(&mutex_);
  EXPERTD_ASSIGN_OR_RETURN(offer_token_, NewSecret());
  offer_ = std::move(fds);
  return offer_token_;
}

absl::StatusOr<std::string> FdTokens::Expect() {
  EXPERTD_ASSIGN_OR_RETURN(std::string token, NewSecret());
  const absl::MutexLock lock(&mutex_);
  if (deposits_.size() == kMaxDeposits) deposits_.pop_front();
  deposits_.push_back({token});
  return token;
}

std::optional<absl::StatusOr<SharedFds>> FdTokens::Redeem(std::string_view token,
                                                          std::vector<Fd>& sent) {
  const absl::MutexLock lock(&mutex_);
  if (!offer_.empty() && token == offer_token_) return std::exchange(offer_, {});

  const auto deposit = std::ranges::find(deposits_, token, &Deposit::token);
  if (deposit == deposits_.end() || !deposit->fds.empty()) return std::nullopt;
  if (sent.empty() || sent.size() > kMaxRegionPieces) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the fd token is for 1 to %d descriptors, and %d came", kMaxRegionPieces, sent.size()));
  }
  deposit->fds = std::exchange(sent, {});
  return SharedFds();
}

absl::StatusOr<std::vector<Fd>> FdTokens::Take(std::string_view token) {
  const absl::MutexLock lock(&mutex_);
  const auto deposit = std::ranges::find(deposits_, token, &Deposit::token);
  if (deposit == deposits_.end()) {
    return absl::InvalidArgumentError("`fd_token` is not this rank's, or has been used");
  }
  if (deposit->fds.empty()) {
    return absl::FailedPreconditionError("no descriptor has been sent with `fd_token`");
  }
  std::vector<Fd> fds = std::move(deposit->fds);
  deposits_.erase(deposit);
  return fds;
}

void FdTokens::Clear() {
  const absl::MutexLock lock(&mutex_);
  offer_.clear();
  deposits_.clear();
}

}  // namespace expertd
