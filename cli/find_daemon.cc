#include "cli/find_daemon.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "cli/common/admin_client.h"
#include "cli/common/text.h"
#include "proto/unix_socket.h"

namespace expertd::cli {
namespace {

/// As in python/expertd/_daemon.py.
constexpr char kPrivateParent[] = "/tmp";
constexpr char kSocketInFolder[] = "run/expertd.sock";

bool MayListen(const std::string& socket) {
  const auto address = UnixAddress(socket);
  if (!address.ok()) return false;
  const int error = TryConnect(*address);
  return error != ENOENT && error != ECONNREFUSED;
}

/// Any user can make a folder or a link of the right name.
bool IsOursAlone(const std::filesystem::path& folder) {
  struct stat status {};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

}  // namespace

std::vector<std::string> FindPrivateDaemons() {
  const char* named = std::getenv("EXPERTD_SOCKET");
  if ((named != nullptr && *named != '\0') || MayListen(std::string(kDefaultSocket))) return {};
  const std::string prefix = absl::StrCat("expertd-", geteuid(), "-");
  std::vector<std::string> sockets;
  std::error_code error;
  for (std::filesystem::directory_iterator next(kPrivateParent, error), end; next != end;
       next.increment(error)) {
    const std::filesystem::path& folder = next->path();
    if (folder.filename().string().starts_with(prefix) && IsOursAlone(folder) &&
        MayListen(folder / kSocketInFolder)) {
      sockets.push_back(folder / kSocketInFolder);
    }
  }
  std::ranges::sort(sockets);
  return sockets;
}

absl::StatusOr<std::string> ChoosePrivateDaemon(const std::string& group) {
  const std::vector<std::string> sockets = FindPrivateDaemons();
  if (sockets.size() <= 1) return sockets.empty() ? "" : sockets[0];
  std::vector<std::string> fitting;
  std::string list;
  for (const std::string& socket : sockets) {
    const std::vector<std::string> names = GroupNamesAt(socket);
    if (group.empty() ? !names.empty() : std::ranges::count(names, group) != 0)
      fitting.push_back(socket);
    absl::StrAppend(&list, "\n  ", Printable(socket), names.empty() ? "  no groups" : "");
    for (const std::string& name : names) absl::StrAppend(&list, "  \"", Printable(name), "\"");
  }
  if (fitting.size() == 1) return fitting[0];
  return absl::InvalidArgumentError(
      absl::StrCat("this user has ", sockets.size(),
                   " private daemons; name one of their groups, or a socket with --socket:", list));
}

std::vector<std::string> GroupNamesAt(const std::string& socket) {
  const auto daemon = AdminClient::Open(socket, absl::Seconds(1));
  const auto status = daemon.ok() ? daemon->Status() : daemon.status();
  std::vector<std::string> names;
  if (status.ok()) {
    for (const v1::GroupStatus& group : status->groups()) names.push_back(group.name());
  }
  return names;
}

}  // namespace expertd::cli
