#pragma once

#include "absl/functional/function_ref.h"
#include "daemon/supervisor/callers/fd_tokens.h"

namespace expertd {

/// As FdTokens::Redeem(), for all members.
using RedeemToken = absl::FunctionRef<std::optional<absl::StatusOr<SharedFds>>(
    std::string_view token, std::vector<Fd>& sent)>;

/// Reads the request that waits on a connection of the fd socket, and answers it. `admission` is
/// the answer for a user who is not admitted, and otherwise OK.
void AnswerFdRequest(int socket, const absl::Status& admission, RedeemToken redeem);

}  // namespace expertd
