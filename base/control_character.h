#pragma once

#include <cstddef>

#include "absl/strings/ascii.h"

namespace expertd {

/// The length in bytes of the control character at `text[at]`, or 0 if there is none. Besides
/// ASCII's, terminals obey U+0080 to U+009F, which UTF-8 writes as C2 80 to C2 9F. So in both kinds
/// the last byte is the code point.
template <class Text>
size_t ControlCharacterBytes(const Text& text, size_t at) {
  if (absl::ascii_iscntrl(text[at])) return 1;
  return text[at] == '\xC2' && at + 1 < text.size() && (text[at + 1] & 0xE0) == 0x80 ? 2 : 0;
}

}  // namespace expertd
