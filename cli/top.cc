#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "cli/common/admin_client.h"
#include "cli/common/commands.h"
#include "cli/common/json.h"
#include "cli/common/text.h"
#include "cli/rates.h"

namespace expertd::cli {
namespace {

std::string Number(double value) { return absl::StrFormat("%.*f", value < 1000 ? 1 : 0, value); }

std::string Format(const Top::Group& group) {
  std::string text = absl::StrCat("group \"", Printable(group.name()), "\"\n");
  if (group.has_slowest_rank()) {
    absl::StrAppendFormat(&text, "  slowest rank: %d, awaited %.0f%% of the time\n",
                          group.slowest_rank(), 100 * group.slowest_share());
  }
  const char* lead = "  hottest experts: ";
  for (const Top::Expert& hot : group.hottest()) {
    absl::StrAppendFormat(&text, "%s%d (%.1fx)", std::exchange(lead, ", "), hot.expert(),
                          hot.over_mean());
  }
  if (!group.hottest().empty()) text += "\n";
  if (group.network_bytes_per_second() > 0) {
    const auto bytes = static_cast<uint64_t>(group.network_bytes_per_second());
    absl::StrAppend(&text, "  to other nodes: ", FormatBytes(bytes), "/s\n");
  }
  std::vector<std::vector<std::string>> rows = {
      {"RANK", "OPERATION", "PER SECOND", "TOKENS/S", "P50 US", "P99 US", "MAX US", "FAILURES"}};
  for (const Top::Row& row : group.rows()) {
    rows.push_back({absl::StrCat(row.rank()), row.operation().empty() ? "-" : row.operation(),
                    Number(row.per_second()), Number(row.tokens_per_second()), Number(row.p50_us()),
                    Number(row.p99_us()), Number(row.max_us()),
                    absl::StrFormat("%.0f", row.failures()),
                    row.stale() ? "its engine does not answer" : ""});
  }
  return text + FormatTable(rows, "  ") + "\n";
}

}  // namespace

Result RunTop(const AdminClient& daemon, const AdminOptions& options) {
  constexpr char kClearScreen[] = "\x1b[H\x1b[J";
  const bool redraws = options.count != 1 && isatty(STDOUT_FILENO) != 0;
  EXPERTD_ASSIGN_OR_RETURN(v1::ActivityResponse before, daemon.Activity(options.group));
  for (int left = options.count; options.count == 0 || left-- > 0;) {
    absl::SleepFor(options.interval);
    EXPERTD_ASSIGN_OR_RETURN(v1::ActivityResponse after, daemon.Activity(options.group));
    const Top top = RatesBetween(before, after);
    std::string text = redraws ? kClearScreen : "";
    for (const Top::Group& group : top.groups()) text += Format(group);
    if (top.groups().empty()) text += "no groups\n";
    EXPERTD_RETURN_IF_ERROR(Show(options.json, top, text));
    before = std::move(after);
  }
  return Outcome::kWell;
}

}  // namespace expertd::cli
