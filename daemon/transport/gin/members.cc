#include "daemon/transport/gin/members.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace expertd::gin {

std::string AddressFor(const ncclUniqueId& id) {
  return absl::StrCat(NCCL_VERSION_CODE, " ", absl::Base64Escape({id.internal, sizeof id}));
}

absl::StatusOr<Members> Members::From(std::span<const std::string> endpoint_addresses) {
  Members members;
  for (int rank = 0; rank < std::ssize(endpoint_addresses); ++rank) {
    if (endpoint_addresses[rank].empty()) continue;
    const std::pair<std::string, std::string> parts = absl::StrSplit(endpoint_addresses[rank], ' ');
    int version = 0;
    std::string id;
    if (!absl::SimpleAtoi(parts.first, &version) || !absl::Base64Unescape(parts.second, &id) ||
        id.size() != sizeof(ncclUniqueId)) {
      return absl::InvalidArgumentError(absl::StrCat("rank ", rank, " sent no NCCL id"));
    }
    if (version != NCCL_VERSION_CODE) {
      return absl::FailedPreconditionError(
          absl::StrCat("rank ", rank, " has NCCL ", VersionText(version), ", and this rank ",
                       VersionText(NCCL_VERSION_CODE), "; all nodes need the same release"));
    }
    members.ranks.push_back(rank);
    std::ranges::copy(id, members.ids.emplace_back().internal);
  }
  return members;
}

}  // namespace expertd::gin
