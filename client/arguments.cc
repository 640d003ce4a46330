#include "client/arguments.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"

namespace expertd::client {
namespace {

/// No version's struct is larger, so a larger `size` is one that was never set.
constexpr size_t kMaxStructBytes = 4096;

absl::StatusOr<size_t> SizeOf(const void* theirs, const char* name) {
  EXPERTD_RETURN_IF_ERROR(CheckNotNull(theirs, name));
  size_t size = 0;
  std::memcpy(&size, theirs, sizeof size);
  if (size > sizeof size && size <= kMaxStructBytes) return size;
  return absl::InvalidArgumentError(
      absl::StrFormat("`%s->size` is %d; set it to the struct's sizeof", name, size));
}

}  // namespace

absl::Status RefuseNull(const char* name) {
  return absl::InvalidArgumentError(absl::StrFormat("`%s` is NULL", name));
}

absl::Status CheckRange(const char* name, int64_t value, int64_t least, int64_t most) {
  if (least <= value && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("`%s` is %d; it must be from %d to %d", name, value, least, most));
}

absl::Status ReadSized(const void* theirs, void* ours, size_t our_size, const char* name) {
  EXPERTD_ASSIGN_OR_RETURN(const size_t their_size, SizeOf(theirs, name));
  const auto* bytes = static_cast<const char*>(theirs);
  for (size_t offset = our_size; offset < their_size; ++offset) {
    if (bytes[offset] == 0) continue;
    return absl::UnimplementedError(absl::StrFormat(
        "`%s` sets a field at byte %d, and libexpertd %s knows only the first %d bytes; use the "
        "library of the header that the program was built with",
        name, offset, EXPERTD_VERSION, our_size));
  }
  std::memcpy(ours, theirs, std::min(our_size, their_size));
  return absl::OkStatus();
}

absl::Status WriteSized(const void* ours, size_t our_size, void* theirs, const char* name) {
  EXPERTD_ASSIGN_OR_RETURN(const size_t their_size, SizeOf(theirs, name));
  std::memset(theirs, 0, their_size);
  std::memcpy(theirs, ours, std::min(our_size, their_size));
  std::memcpy(theirs, &their_size, sizeof their_size);
  return absl::OkStatus();
}

}  // namespace expertd::client
