#include "proto/trust.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "proto/unix_socket.h"

namespace expertd {
namespace {

namespace fs = std::filesystem;

constexpr char kTrustVariable[] = "EXPERTD_DAEMON_UID";
/// Linux's own limit on the symbolic links of one path.
constexpr int kMaxLinks = 40;
/// These are open to all users of a host, however they are mounted into a container.
constexpr std::array kScratchFolders = {"/tmp", "/var/tmp", "/dev/shm", "/run/lock"};

struct File {
  /// It has no symbolic link before its last part.
  fs::path path;
  struct stat status;

  uid_t owner() const { return status.st_uid; }
  /// The group's bits also show whether an ACL lets anybody write.
  bool open_to_others() const { return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0; }
  bool sticky() const { return (status.st_mode & S_ISVTX) != 0; }
};

absl::StatusOr<File> Inspect(const fs::path& path) {
  File file{path, {}};
  if (lstat(path.c_str(), &file.status) == 0) return file;
  return absl::ErrnoToStatus(errno, "cannot inspect " + path.string());
}

/// Whether an administrator has mounted something at `file`. Any user can mount FUSE.
bool IsMounted(const File& file) {
  struct statfs system {};
  if (S_ISLNK(file.status.st_mode) || statfs(file.path.c_str(), &system) != 0 ||
      system.f_type == FUSE_SUPER_MAGIC) {
    return false;
  }
  struct statx extended {};
  if (statx(AT_FDCWD, file.path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &extended) == 0 &&
      (extended.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT) != 0) {
    return (extended.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  }
  // Before Linux 5.8 only a mount of another file system shows.
  const absl::StatusOr<File> folder = Inspect(file.path.parent_path());
  return folder.ok() && folder->status.st_dev != file.status.st_dev;
}

/// Whether `folder` is a volume that a pod shares with its daemon. Kubernetes opens an emptyDir to
/// all users, but only the pod's containers can reach it.
bool IsDaemonsVolume(const File& folder, const Parties& parties) {
  if (!IsMounted(folder) || std::ranges::count(kScratchFolders, folder.path.native()) != 0) {
    return false;
  }
  struct statvfs mount {};
  if (statvfs(folder.path.c_str(), &mount) == 0 && (mount.f_flag & ST_RDONLY) != 0) return true;
  return parties.in_other_container && folder.path == fs::path(kDefaultSocket).parent_path();
}

bool IsTrusted(uid_t user, const Parties& parties) {
  return std::ranges::count(parties.trusted, user) != 0;
}

/// Fails if a user who is not trusted could have put `entry` into `folder` without leave.
absl::Status CheckEntry(const File& folder, const File& entry, const Parties& parties) {
  // The walk has reached this folder, so its owner has it from a trusted user. A user namespace
  // shows the host's root as unmapped.
  const uid_t owner = folder.owner();
  if (!IsTrusted(owner, parties) && owner != parties.daemon && owner != parties.unmapped) {
    return absl::PermissionDeniedError(
        absl::StrFormat("the folder %s belongs to uid %d", folder.path.string(), owner));
  }
  if (!folder.open_to_others() || IsMounted(entry)) return absl::OkStatus();
  if (folder.sticky() && IsTrusted(entry.owner(), parties)) return absl::OkStatus();
  if (S_ISSOCK(entry.status.st_mode) && IsDaemonsVolume(folder, parties)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "other users can write to the folder %s (mode %o), and so could have put %s there",
      folder.path.string(), folder.status.st_mode & 07777, entry.path.filename().string()));
}

/// Follows `path` from the root as the kernel does, and checks each step. No stranger can change a
/// step that has passed, so the later ones may name it by its path.
absl::StatusOr<File> Walk(const std::string& path, const Parties& parties) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the working folder");
  std::deque<fs::path> ahead(absolute.begin(), absolute.end());
  File here{};
  for (int links = 0; !ahead.empty();) {
    const fs::path name = std::move(ahead.front());
    ahead.pop_front();
    if (name.empty() || name == ".") continue;
    if (name.is_absolute() || name == "..") {
      EXPERTD_ASSIGN_OR_RETURN(here, Inspect(name == ".." ? here.path.parent_path() : "/"));
      continue;
    }
    EXPERTD_ASSIGN_OR_RETURN(File entry, Inspect(here.path / name));
    EXPERTD_RETURN_IF_ERROR(CheckEntry(here, entry, parties));
    if (!S_ISLNK(entry.status.st_mode)) {
      here = std::move(entry);
      continue;
    }
    const fs::path target = fs::read_symlink(entry.path, error);
    if (error || ++links > kMaxLinks) {
      return absl::ErrnoToStatus(error ? error.value() : ELOOP,
                                 "cannot follow " + entry.path.string());
    }
    ahead.insert(ahead.begin(), target.begin(), target.end());
  }
  return here;
}

std::optional<uid_t> UnmappedUser() {
  uint64_t inside = 0, outside = 0, count = 0;
  std::ifstream map("/proc/self/uid_map");
  if (!map.is_open() || (map >> inside >> outside >> count && count == UINT32_MAX)) {
    return std::nullopt;
  }
  uid_t user = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> user ? user : 65534;
}

absl::StatusOr<std::vector<uid_t>> NamedUsers() {
  std::vector<uid_t> users;
  const char* text = std::getenv(kTrustVariable);
  if (text == nullptr) return users;
  for (const absl::string_view word : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &users.emplace_back())) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is \"%s\", but must be numbers of users with commas between", kTrustVariable, text));
    }
  }
  return users;
}

}  // namespace

absl::Status CheckDaemonAt(const std::string& path, const Parties& parties) {
  if (IsTrusted(parties.daemon, parties)) return absl::OkStatus();
  const absl::StatusOr<File> socket = Walk(path, parties);
  if (socket.ok() && S_ISSOCK(socket->status.st_mode) && socket->owner() == parties.daemon) {
    return absl::OkStatus();
  }
  // A daemon that is stopping or starting removes its socket, and the caller may try again.
  if (absl::IsNotFound(socket.status())) return absl::UnavailableError(socket.status().message());
  const bool unmapped = parties.daemon == parties.unmapped;
  return absl::PermissionDeniedError(absl::StrFormat(
      "the daemon at %s is refused, as another user may have put it there: it runs as %s, and %s. "
      "Use a folder that root has given to the daemon's user alone, as the service has %s%s",
      path,
      unmapped ? "a user from outside this user namespace" : absl::StrCat("uid ", parties.daemon),
      socket.ok() ? "the file at that path is not its socket" : socket.status().message(),
      fs::path(kDefaultSocket).parent_path().string(),
      unmapped ? ""
               : absl::StrFormat(", or set %s=%d if you trust that user", kTrustVariable,
                                 parties.daemon)));
}

absl::Status CheckDaemon(const Fd& socket, const std::string& path) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) {
    return absl::ErrnoToStatus(errno, "cannot tell who listens at " + path);
  }
  Parties parties{.daemon = peer.uid, .in_other_container = peer.pid == 0};
  parties.unmapped = UnmappedUser();
  EXPERTD_ASSIGN_OR_RETURN(parties.trusted, NamedUsers());
  for (const uid_t user : {uid_t{0}, geteuid()}) {
    if (user != parties.unmapped) parties.trusted.push_back(user);
  }
  return CheckDaemonAt(path, parties);
}

}  // namespace expertd
