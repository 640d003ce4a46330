#include "daemon/transport/common/options.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace expertd {
namespace {

absl::Status Refusal(const std::string& name, const std::string& takes, const std::string& text) {
  return absl::InvalidArgumentError(
      absl::StrCat("--", name, " takes ", takes, ", not \"", absl::CEscape(text), "\""));
}

}  // namespace

std::string TextOption(const TransportOptions& options, const std::string& name) {
  const auto found = options.find(name);
  return found == options.end() ? "" : found->second;
}

absl::StatusOr<int> NumberOption(const TransportOptions& options, const std::string& name,
                                 int fallback, int least, int most) {
  const std::string text = TextOption(options, name);
  if (text.empty()) return fallback;
  int value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return value;
  return Refusal(name, absl::StrCat("a number from ", least, " to ", most), text);
}

absl::StatusOr<std::string> ChoiceOption(const TransportOptions& options, const std::string& name,
                                         std::initializer_list<const char*> choices) {
  std::string text = TextOption(options, name);
  if (text.empty()) return *choices.begin();
  if (std::ranges::find(choices, text) != choices.end()) return text;
  return Refusal(name, "one of " + absl::StrJoin(choices, ", "), text);
}

}  // namespace expertd
