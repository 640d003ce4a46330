// Checks what callers pass. They may have been built with another version's header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/status.h"

namespace expertd::client {

[[gnu::cold]] absl::Status RefuseNull(const char* name);
inline absl::Status CheckNotNull(const void* pointer, const char* name) {
  return pointer != nullptr ? absl::OkStatus() : RefuseNull(name);
}
absl::Status CheckRange(const char* name, int64_t value, int64_t least, int64_t most);

/// Copies the bits of a caller's enum, which C lets hold values that C++ may not load.
template <class To, class Enum>
To ReadEnum(const Enum& theirs) {
  static_assert(sizeof(To) == sizeof(Enum));
  To ours;
  std::memcpy(&ours, &theirs, sizeof ours);
  return ours;
}

/// Copies as much of `theirs` as `ours` holds. The rest of `theirs` must be zero: a field that this
/// version does not know can be ignored only while it has its default.
absl::Status ReadSized(const void* theirs, void* ours, size_t our_size, const char* name);

/// Copies as much of `ours` as `theirs` holds, and zeroes the rest of `theirs` except its `size`.
absl::Status WriteSized(const void* ours, size_t our_size, void* theirs, const char* name);

/// The fields that an older caller lacks are zero in the result.
template <class T>
absl::StatusOr<T> ReadSized(const T* theirs, const char* name) {
  T ours{};
  EXPERTD_RETURN_IF_ERROR(ReadSized(theirs, &ours, sizeof ours, name));
  return ours;
}

}  // namespace expertd::client
