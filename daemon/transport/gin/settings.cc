#include "daemon/transport/gin/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/net/gin_credits.h"

namespace expertd::gin {
namespace {

constexpr uint32_t kLeastDepth = GinCredits::kEntriesOfTicket;
constexpr uint32_t kMaxDepth = 1 << 16;

absl::StatusOr<uint32_t> ParseDepth(const std::string& name, const std::string& text) {
  uint32_t depth = 0;
  if (absl::SimpleAtoi(text, &depth) && depth >= kLeastDepth && depth <= kMaxDepth) return depth;
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", absl::CEscape(text),
                                                 "\"; gin needs ", kLeastDepth, " to ", kMaxDepth));
}

}  // namespace

absl::StatusOr<Settings> Settings::From(const TransportOptions& options) {
  Settings settings;
  if (options.contains(kLibraryOption)) settings.library = options.at(kLibraryOption);
  if (options.contains(kDepthOption)) {
    EXPERTD_ASSIGN_OR_RETURN(settings.queue_depth, ParseDepth(absl::StrCat("--", kDepthOption),
                                                              options.at(kDepthOption)));
  }
  for (const char* name : {"NCCL_GIN_GDAKI_QP_DEPTH", "NCCL_GIN_PROXY_QUEUE_SIZE"}) {
    const char* text = std::getenv(name);
    // -1 asks NCCL for its default.
    if (text == nullptr || std::string_view(text) == "-1") continue;
    EXPERTD_ASSIGN_OR_RETURN(const uint32_t depth, ParseDepth(name, text));
    settings.queue_depth = std::min(settings.queue_depth, depth);
  }
  return settings;
}

}  // namespace expertd::gin
