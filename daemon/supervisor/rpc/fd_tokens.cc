#include "daemon/supervisor/rpc/fd_tokens.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "daemon/common/secret.h"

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
  if (deposit == deposits_.end() || deposit->fd.valid()) return std::nullopt;
  if (sent.size() != 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the fd token is for one descriptor, and %d came", sent.size()));
  }
  deposit->fd = std::move(sent[0]);
  return SharedFds();
}

absl::StatusOr<Fd> FdTokens::Take(std::string_view token) {
  const absl::MutexLock lock(&mutex_);
  const auto deposit = std::ranges::find(deposits_, token, &Deposit::token);
  if (deposit == deposits_.end()) {
    return absl::InvalidArgumentError("`fd_token` is not this rank's, or has been used");
  }
  if (!deposit->fd.valid()) {
    return absl::FailedPreconditionError("no descriptor has been sent with `fd_token`");
  }
  Fd fd = std::move(deposit->fd);
  deposits_.erase(deposit);
  return fd;
}

void FdTokens::Clear() {
  const absl::MutexLock lock(&mutex_);
  offer_.clear();
  deposits_.clear();
}

}  // namespace expertd
