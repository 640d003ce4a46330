// Between messages and the structs that kernels use. Values out of range pass through unchanged, so
// that CheckCommand() is the one place that refuses them.
#pragma once

#include <limits>

#include "base/status.h"
#include "expertd/v1/command.pb.h"
#include "kernels/abi/window.h"

namespace expertd {

/// Every enumeration but Operation is its C twin plus one, which leaves 0 for "unspecified".
/// Placement is the other exception: its "unspecified" is C's "auto", so it needs only a cast.
template <class Wire, class Native>
constexpr Wire ToWireEnum(Native value) {
  const auto number = static_cast<int32_t>(value);
  const bool shifts = number >= 0 && number < std::numeric_limits<int32_t>::max();
  return static_cast<Wire>(shifts ? number + 1 : number);
}

template <class Native>
constexpr Native FromWireEnum(int32_t number) {
  return static_cast<Native>(number > 0 ? number - 1 : number);
}

v1::Shape ToProto(const Shape& shape);
Shape FromProto(const v1::Shape& shape);

v1::WindowLayout ToProto(const WindowLayout& layout);
WindowLayout FromProto(const v1::WindowLayout& layout);

/// The buffers of `command` are references.
v1::Command ToProto(const Command& command);
/// Fails only for a buffer that no reference can express.
absl::StatusOr<Command> FromProto(const v1::Command& command);

}  // namespace expertd
