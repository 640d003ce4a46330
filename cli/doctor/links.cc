#include "cli/doctor/links.h"

#include <sys/utsname.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "bench/report.pb.h"
#include "cli/common/process.h"
#include "google/protobuf/util/json_util.h"

namespace expertd::cli {
namespace {

/// The hosts' own checks take different times, and so does whoever starts them.
constexpr int kTimeoutMs = 120'000;

Finding DescribeHost() {
  utsname host{};
  uname(&host);
  return {"host", Grade::kOk,
          absl::StrFormat("%s, Linux %s on %s, expertctl %s", host.nodename, host.release,
                          host.machine, EXPERTD_VERSION)};
}

/// One report for a single token, and one for a prefill batch.
absl::StatusOr<std::vector<Report>> RunBench(const DoctorOptions& options, int gpus,
                                             const std::string& socket) {
  std::vector<std::string> command = {
      "/proc/self/exe",
      "bench",
      "--json",
      "--layout=token",
      "--group=doctor",
      gpus == 0 ? "--backend=cpu" : "--backend=cuda",
      gpus == 0 ? "--tokens=1,64" : "--tokens=1,2048",
      absl::StrCat("--ranks=", options.ranks.value_or(options.nodes * std::max(gpus, 1))),
      absl::StrCat("--nodes=", options.nodes),
      absl::StrCat("--node=", *options.node),
      absl::StrCat("--timeout-ms=", kTimeoutMs)};
  const auto pass = [&](const char* flag, const std::string& value) {
    if (!value.empty()) command.push_back(flag + value);
  };
  const bool is_private = !options.peer_secret_file.empty();
  pass("--rendezvous=", options.rendezvous);
  pass("--peer-secret-file=", options.peer_secret_file);
  pass(is_private ? "--daemon-flag=--config=" : "--socket=", is_private ? options.config : socket);
  EXPERTD_ASSIGN_OR_RETURN(const std::string lines, RunProgram(command));
  std::vector<Report> reports;
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    if (!google::protobuf::util::JsonStringToMessage(std::string(line), &reports.emplace_back())
             .ok() ||
        !reports.back().verified()) {
      return absl::InternalError(line);
    }
  }
  if (reports.size() != 2) return absl::InternalError(lines);
  return reports;
}

Finding DescribeLinks(const Report& report) {
  std::string detail = absl::StrFormat(
      "%d ranks on %d nodes have joined over %s (%s), and their results match the reference",
      report.ranks(), report.nodes(), report.transport(), report.transport_reason());
  for (const Report::Link& link : report.links()) {
    absl::StrAppend(&detail, "\nrank ", link.rank(), ": ", link.description());
  }
  return {"links", Grade::kOk, detail};
}

Finding JudgeSpeed(const Report& token, const Report& batch) {
  Finding finding{
      "link speed", Grade::kOk,
      absl::StrFormat("1 token a rank: dispatch and combine take %.0f us\n"
                      "%d tokens a rank: dispatch sends %.2f GB/s in all, and combine %.2f",
                      token.pair_us(), batch.tokens(), batch.dispatch_network_gb_per_s(),
                      batch.combine_network_gb_per_s())};
  if (!batch.has_provider_gb_per_s()) return finding;
  const double mean = batch.provider_gb_per_s() / batch.ranks();
  absl::StrAppendFormat(
      &finding.detail,
      "\nthe bare provider sends %.2f GB/s in all, of which those are %.0f%% and %.0f%%"
      "\nit sends %.2f GB/s for the mean rank, and %.2f for the slowest, rank %d",
      batch.provider_gb_per_s(), 100 * batch.dispatch_over_provider(),
      100 * batch.combine_over_provider(), mean, batch.provider_slowest_gb_per_s(),
      batch.provider_slowest_rank());
  // A port that has trained at half its rate lies below this among eight.
  if (batch.provider_slowest_gb_per_s() < 0.7 * mean) {
    finding.grade = Grade::kWarning;
    finding.remedy =
        "check the rate, the cable and the PCIe link of that rank's NICs, and of those of its "
        "counterpart on the neighbouring node";
  }
  return finding;
}

}  // namespace

Findings CheckLinks(const DoctorOptions& options, int gpus, const std::string& socket) {
  const absl::StatusOr<std::vector<Report>> reports = RunBench(options, gpus, socket);
  if (reports.ok()) {
    return {DescribeHost(), DescribeLinks(reports->back()),
            JudgeSpeed(reports->front(), reports->back())};
  }
  return {DescribeHost(),
          {"links", Grade::kFailed, std::string(reports.status().message()),
           "start this on every host within two minutes, each with its own --node, and read what "
           "the others print"}};
}

}  // namespace expertd::cli
