#include "client/await_daemon.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "proto/unix_socket.h"

namespace expertd::client {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(20);

}  // namespace

absl::Status AwaitDaemon(const std::string& path, absl::Duration limit,
                         const Interruption& interruption) {
  EXPERTD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  const absl::Time deadline = SteadyNow() + limit;
  while (const int error = TryConnect(address)) {
    if (!MayYetListen(error)) {
      return absl::ErrnoToStatus(error, "cannot connect to the daemon at " + path);
    }
    if (interruption.raised()) return absl::CancelledError("the join was interrupted");
    if (SteadyNow() >= deadline) {
      return absl::UnavailableError(absl::StrFormat(
          "no daemon listens at %s after %s (%s); start expertd, or name its socket in "
          "$EXPERTD_SOCKET",
          path, absl::FormatDuration(limit), std::generic_category().message(error)));
    }
    absl::SleepFor(kInterval);
  }
  return absl::OkStatus();
}

}  // namespace expertd::client
