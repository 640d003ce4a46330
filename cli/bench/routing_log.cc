#include "cli/bench/routing_log.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "cli/common/text.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/abi/limits.h"

namespace expertd::cli {
namespace {

using google::protobuf::Struct;
using google::protobuf::Value;

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

std::string Excerpt(absl::string_view text) {
  constexpr size_t kMaxBytes = 100;
  return absl::StrFormat("`%s%s`", Printable(std::string(text.substr(0, kMaxBytes))),
                         text.size() > kMaxBytes ? "..." : "");
}

std::string Excerpt(const Value& value) {
  std::string json;
  return google::protobuf::util::MessageToJsonString(value, &json).ok() ? Excerpt(json) : "a value";
}

/// Python's None counts as absent.
const Value* Find(const Struct& line, const std::string& name) {
  const auto field = line.fields().find(name);
  return field == line.fields().end() || field->second.has_null_value() ? nullptr : &field->second;
}

bool IsIntegerIn(const Value& value, int lowest, int highest) {
  const double number = value.number_value();
  return value.has_number_value() && number == std::trunc(number) && number >= lowest &&
         number <= highest;
}

class Parser {
 public:
  explicit Parser(const RoutingFlags& flags) {
    if (flags.topk) topk_ = {*flags.topk, "--topk"};
    if (flags.experts) experts_ = {*flags.experts, "--experts"};
  }

  absl::Status AddLine(absl::string_view text, int64_t number) {
    // Python writes these, which JSON lacks, and weights from a warm-up may hold them.
    const std::string json =
        absl::StrReplaceAll(text, {{"NaN", "null"}, {"-Infinity", "null"}, {"Infinity", "null"}});
    Struct line;
    if (!google::protobuf::util::JsonStringToMessage(json, &line).ok()) {
      return Invalid("%s is not one whole JSON object", Excerpt(text));
    }
    if (const Value* ids = Find(line, "topk_ids")) return AddIds(*ids, number);
    if (Find(line, "topk_weights") != nullptr) {
      return Invalid("%s has topk_weights but no topk_ids", Excerpt(text));
    }
    return AddHeader(line, number);
  }

  absl::StatusOr<RoutingLog> Finish() && {
    if (log_.ids.empty()) return Invalid("no line has topk_ids");
    log_.topk = topk_->value;
    log_.experts = experts_ ? experts_->value : std::max(largest_id_ + 1, 1);
    return std::move(log_);
  }

 private:
  /// A number that is settled, and who settled it.
  struct Known {
    int value;
    std::string source;
  };

  absl::Status AddHeader(const Struct& line, int64_t number) {
    const Value* field = Find(line, "num_experts");
    if (field == nullptr) return absl::OkStatus();
    if (!IsIntegerIn(*field, 1, kMaxExperts)) {
      return Invalid("num_experts is %s, not a whole number from 1 to %d", Excerpt(*field),
                     kMaxExperts);
    }
    const auto experts = static_cast<int>(field->number_value());
    if (experts_ && experts_->value != experts) {
      return Invalid("num_experts is %d, but %s says %d", experts, experts_->source,
                     experts_->value);
    }
    if (largest_id_ >= experts) {
      return Invalid("num_experts is %d, but an earlier line names expert %d", experts,
                     largest_id_);
    }
    if (!experts_) experts_ = {experts, absl::StrFormat("num_experts on line %d", number)};
    return absl::OkStatus();
  }

  absl::Status AddIds(const Value& ids, int64_t number) {
    const int count = ids.list_value().values_size();
    if (count < 1 || count > kMaxTopk) {
      return Invalid("topk_ids is %s, not a list of 1 to %d experts", Excerpt(ids), kMaxTopk);
    }
    for (const Value& value : ids.list_value().values()) {
      if (!IsIntegerIn(value, -1, kMaxExperts - 1)) {
        return Invalid("topk_ids holds %s, not a whole number from -1 to %d", Excerpt(value),
                       kMaxExperts - 1);
      }
      const auto id = static_cast<int>(value.number_value());
      if (experts_ && id >= experts_->value) {
        return Invalid("topk_ids holds %d, but %s says that there are %d experts, counted from 0",
                       id, experts_->source, experts_->value);
      }
      largest_id_ = std::max(largest_id_, id);
      log_.ids.push_back(id);
    }
    if (!topk_) topk_ = {count, absl::StrFormat("line %d", number)};
    if (count != topk_->value) {
      return Invalid("topk_ids %s has %d experts, but %s has %d", Excerpt(ids), count,
                     topk_->source, topk_->value);
    }
    return absl::OkStatus();
  }

  RoutingLog log_;
  std::optional<Known> topk_;
  std::optional<Known> experts_;
  int largest_id_ = -1;
};

}  // namespace

int64_t RoutingLog::WarmUpTokens() const {
  constexpr int64_t kShortestWarmUp = 16;
  int64_t run = 1;
  while (run < tokens() &&
         std::is_permutation(ids.begin(), ids.begin() + topk, ids.begin() + run * topk)) {
    ++run;
  }
  return run >= kShortestWarmUp ? run : 0;
}

absl::StatusOr<RoutingLog> ParseRoutingLog(std::istream& lines, const RoutingFlags& flags) {
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  Parser parser(flags);
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const auto text = absl::StripAsciiWhitespace(absl::StripPrefix(line, kByteOrderMark));
    if (text.empty()) continue;
    if (absl::Status status = parser.AddLine(text, number); !status.ok()) {
      return Invalid("line %d: %s", number, status.message());
    }
  }
  if (lines.bad()) return absl::ErrnoToStatus(errno, "cannot read it");
  return std::move(parser).Finish();
}

absl::StatusOr<RoutingLog> ReadRoutingLog(const std::string& path, const RoutingFlags& flags) {
  std::ifstream file(path);
  auto log = file ? ParseRoutingLog(file, flags) : absl::ErrnoToStatus(errno, "cannot open it");
  if (!log.ok()) return Invalid("%s: %s", path, log.status().message());
  return log;
}

}  // namespace expertd::cli
