#include "daemon/common/secret.h"

#include <unistd.h>

#include <array>
#include <cerrno>

#include "absl/strings/escaping.h"

namespace expertd {

absl::StatusOr<std::string> NewSecret() {
  std::array<char, 16> bytes;
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot get random bytes");
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

}  // namespace expertd
