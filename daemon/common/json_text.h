#pragma once

#include <string>

#include "absl/strings/str_format.h"
#include "base/control_character.h"

namespace expertd {

/// UTF-8 `text` as a JSON string, with its quotes. No control character is left for a terminal to
/// obey, not even U+007F to U+009F, which JSON would allow.
inline std::string JsonText(absl::string_view text) {
  std::string json = "\"";
  for (size_t i = 0; i < text.size(); ++i) {
    if (const size_t bytes = ControlCharacterBytes(text, i); bytes != 0) {
      i += bytes - 1;
      absl::StrAppendFormat(&json, "\\u%04x", static_cast<unsigned char>(text[i]));
    } else {
      if (text[i] == '"' || text[i] == '\\') json += '\\';
      json += text[i];
    }
  }
  return json + '"';
}

}  // namespace expertd
