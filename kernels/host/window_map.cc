#include "kernels/host/window_map.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace expertd {
namespace {

/// A descriptor for each id.
absl::StatusOr<std::vector<int>> Spread(std::span<const uint64_t> ids, std::span<const Fd> files) {
  const auto windows = std::ssize(ids) - std::ranges::count(ids, 0);
  if (windows == 0 || windows != std::ssize(files)) {
    return absl::InternalError(
        absl::StrFormat("%d descriptors came for %d windows", files.size(), windows));
  }
  std::vector<int> spread;
  auto file = files.begin();
  for (const uint64_t id : ids) spread.push_back(id == 0 ? Backend::kStandIn : file++->get());
  return spread;
}

}  // namespace

absl::StatusOr<WindowMap> WindowMap::Create(Backend& backend, std::span<const uint64_t> ids,
                                            std::span<const Fd> files, uint64_t window_bytes) {
  EXPERTD_ASSIGN_OR_RETURN(const std::vector<int> fds, Spread(ids, files));
  WindowMap map;
  map.backend_ = &backend;
  map.window_bytes_ = window_bytes;
  map.ids_.assign(ids.begin(), ids.end());
  EXPERTD_ASSIGN_OR_RETURN(map.mapping_, backend.MapShared(fds, window_bytes));
  return map;
}

absl::Status WindowMap::Update(std::span<const uint64_t> ids, std::span<const Fd> files) {
  if (ids.size() != ids_.size()) {
    return absl::InternalError(
        absl::StrFormat("%d windows came for %d ranks", ids.size(), ids_.size()));
  }
  EXPERTD_ASSIGN_OR_RETURN(const std::vector<int> fds, Spread(ids, files));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == 0 || ids[i] == ids_[i]) continue;
    ids_[i] = 0;
    EXPERTD_RETURN_IF_ERROR(backend_->Remap(start() + i * window_bytes_, fds[i], window_bytes_));
    ids_[i] = ids[i];
  }
  return absl::OkStatus();
}

}  // namespace expertd
