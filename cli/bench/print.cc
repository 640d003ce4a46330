#include "cli/bench/print.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/common/json.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

std::string Figure(double value) { return absl::StrFormat("%.*f", value < 100 ? 2 : 1, value); }

std::string DescribeGroup(const Report& report) {
  std::string text = absl::StrFormat("%s, %d rank%s, by %s, placement %s (%s)\n", report.device(),
                                     report.ranks(), report.ranks() == 1 ? "" : "s", report.entry(),
                                     report.placement(), report.placement_reason());
  if (report.policy() != "fail") absl::StrAppend(&text, "policy ", report.policy(), "\n");
  if (report.nodes() > 1) {
    absl::StrAppendFormat(&text, "%d nodes%s, over %s (%s)\n", report.nodes(),
                          report.hosts() == 1 ? " on one host" : "", report.transport(),
                          PrintableMessage(report.transport_reason()));
  }
  if (report.gpus() == 0) return text;
  absl::StrAppendFormat(&text, "%d GPU%s, %d SMs a rank, MPS %s\n", report.gpus(),
                        report.gpus() == 1 ? "" : "s", report.sms(), report.mps() ? "on" : "off");
  if (report.ranks_share_gpu()) text += "ranks share a GPU, so their rows cross no link\n";
  if (!report.mps() && (report.ranks_share_gpu() || report.placement() == "daemon")) {
    text += "without MPS, processes take turns on a GPU: these times measure its time slices\n";
  }
  return text;
}

std::string DescribeWork(const Report& report) {
  std::string text = absl::StrFormat(
      "%d tokens a rank, hidden %d, %d experts, top-%d; %s layout, %s, %s buffers%s\n",
      report.tokens(), report.hidden(), report.experts(), report.topk(), report.layout(),
      report.format(), report.buffers(), report.split() ? ", split calls" : "");
  if (report.has_routing_tokens()) {
    absl::StrAppendFormat(&text,
                          "all %.0f tokens of the routing log are verified (%.0f of warm-up)\n",
                          report.routing_tokens(), report.routing_warm_up_tokens());
  }
  return text + (report.verified() ? "verified: every output matches the reference\n"
                                   : "NOT VERIFIED: an output differs from the reference\n");
}

std::string TransferTable(const Report& r) {
  return FormatTable(
      {{"", "p50 us", "p99 us", "GB/s", "copy us", "x copy", "samples"},
       {"dispatch", Figure(r.dispatch_us()), Figure(r.dispatch_p99_us()),
        Figure(r.dispatch_gb_per_s()), Figure(r.dispatch_copy_us()), Figure(r.dispatch_over_copy()),
        absl::StrCat(r.dispatch_samples())},
       {"combine", Figure(r.combine_us()), Figure(r.combine_p99_us()), Figure(r.combine_gb_per_s()),
        Figure(r.combine_copy_us()), Figure(r.combine_over_copy()),
        absl::StrCat(r.combine_samples())},
       {"pair", Figure(r.pair_us()), Figure(r.pair_p99_us()), Figure(r.pair_gb_per_s()),
        Figure(r.dispatch_copy_us() + r.combine_copy_us()), Figure(r.pair_over_copy()),
        absl::StrCat(r.pair_samples())}});
}

std::string NetworkTable(const Report& r) {
  const auto row = [&](const char* name, double bytes, double over_least, double rate,
                       double share) {
    return std::vector<std::string>{
        name, FormatBytes(static_cast<uint64_t>(bytes)), absl::StrFormat("%.3f", over_least),
        Figure(rate), r.has_provider_gb_per_s() ? absl::StrFormat("%.0f%%", 100 * share) : "-"};
  };
  std::vector<std::vector<std::string>> rows = {
      {"network", "bytes", "x least", "GB/s", "of provider"},
      row("dispatch", r.dispatch_network_bytes(), r.dispatch_over_least(),
          r.dispatch_network_gb_per_s(), r.dispatch_over_provider()),
      row("combine", r.combine_network_bytes(), r.combine_over_least(),
          r.combine_network_gb_per_s(), r.combine_over_provider())};
  if (r.has_provider_gb_per_s())
    rows.push_back({"provider", "", "", Figure(r.provider_gb_per_s())});
  return FormatTable(rows);
}

std::string EmptyTable(const Report& r) {
  const std::string samples = absl::StrCat(r.empty_samples());
  std::vector<std::vector<std::string>> rows = {
      {"", "p50 us", "p99 us", "samples"},
      {"empty command", Figure(r.empty_us()), Figure(r.empty_p99_us()), samples}};
  if (r.has_round_trip_us()) {
    rows.push_back(
        {"bare round trip", Figure(r.round_trip_us()), Figure(r.round_trip_p99_us()), samples});
    rows.push_back({"ratio", Figure(r.empty_over_round_trip())});
  }
  return FormatTable(rows);
}

std::string ToText(const Report& report) {
  std::string text = DescribeGroup(report);
  if (report.has_layout()) text += DescribeWork(report);
  if (report.calls_per_sample() > 1) {
    absl::StrAppendFormat(&text, "a sample is the mean of %d calls in a graph\n",
                          report.calls_per_sample());
  }
  if (report.has_dispatch_us()) text += "\n" + TransferTable(report);
  if (report.has_dispatch_network_gb_per_s()) text += "\n" + NetworkTable(report);
  if (report.has_empty_us()) text += "\n" + EmptyTable(report);
  return text + "\n";
}

/// Protobuf would print all 17 digits of a measurement.
Report Rounded(Report report) {
  const auto* reflection = Report::GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection->ListFields(report, &fields);
  for (const auto* field : fields) {
    if (field->type() != google::protobuf::FieldDescriptor::TYPE_DOUBLE) continue;
    const double value = reflection->GetDouble(report, field);
    reflection->SetDouble(&report, field, std::round(value * 1000) / 1000);
  }
  return report;
}

}  // namespace

absl::Status Print(const Report& report, bool json) {
  return Show(json, Rounded(report), ToText(report));
}

}  // namespace expertd::cli
