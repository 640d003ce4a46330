#include "cli/doctor/doctor.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "bench/report.pb.h"
#include "cli/bench/options.h"
#include "cli/common/admin_client.h"
#include "cli/common/json.h"
#include "cli/common/process.h"
#include "cli/common/text.h"
#include "cli/doctor/gpus.h"
#include "cli/doctor/links.h"
#include "cli/doctor/nics.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/abi/limits.h"
#include "reports.pb.h"

namespace expertd::cli {
namespace {

Finding CheckDaemon(const AdminClient& daemon) {
  const absl::StatusOr<v1::StatusResponse> status = daemon.Status();
  if (absl::IsUnavailable(status.status())) {
    return {"daemon", Grade::kWarning, "none answers at " + daemon.socket(),
            "start expertd, or name its socket with --socket or $EXPERTD_SOCKET"};
  }
  if (!status.ok()) {
    return {"daemon", Grade::kFailed, std::string(status.status().message()),
            "run this as a user whom the daemon admits, and who trusts the daemon's user"};
  }
  const std::string which = absl::StrCat("expertd ", status->version(), " at ", daemon.socket());
  if (status->protocol_version() != kProtocolVersion) {
    return {"daemon", Grade::kFailed,
            absl::StrFormat("%s has protocol %d, and this expertctl has %d", which,
                            status->protocol_version(), kProtocolVersion),
            "install one release for the daemon and its clients"};
  }
  if (status->draining()) {
    return {"daemon", Grade::kWarning, which + " is draining", "run `expertctl drain --cancel`"};
  }
  return {"daemon", Grade::kOk, which + " answers"};
}

uint64_t LockableBytes() {
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  syscall(SYS_capget, &header, sets);
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return (sets[0].effective >> CAP_IPC_LOCK & 1) != 0 ? RLIM_INFINITY : limit.rlim_cur;
}

std::string RemedyFor(const std::string& transport) {
  if (transport == "fabric") return "install libfabric 1.17 or later (libfabric1)";
  if (transport == "gin") {
    return "install the release of NCCL that expertd was built against, where the daemon's loader "
           "finds it; GIN also needs RDMA";
  }
  return "install libibverbs1 and ibverbs-providers, and mend what `nics` and `gids` report";
}

/// Asks each transport itself, in the daemon's program. Without a NIC only `fabric` is expected.
Findings CheckTransports(const std::string& backend, const DoctorOptions& options, bool has_nic) {
  std::vector<std::string> command = {DaemonProgram(), "--probe", backend};
  if (!options.config.empty()) command.insert(command.end(), {"--config", options.config});
  const absl::StatusOr<std::string> lines = RunProgram(command);
  if (!lines.ok()) {
    return {{"transports", Grade::kFailed, std::string(lines.status().message()),
             "put the expertd of this release beside expertctl or on PATH, and mend its settings"}};
  }
  Findings findings;
  for (const absl::string_view line : absl::StrSplit(*lines, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits('\t', 2));
    if (fields.size() != 3 || fields[1] == "warns") continue;
    const std::string& name = fields[0];
    const bool expected = name == "fabric" || (has_nic && (name != "gin" || backend == "cuda"));
    const Grade lacking = expected ? Grade::kWarning : Grade::kSkipped;
    const Grade grade = fields[1] == "works" ? Grade::kOk : lacking;
    findings.push_back({name == "gin" ? "nccl and gin" : "transport " + name, grade, fields[2],
                        grade == Grade::kOk ? "" : RemedyFor(name)});
  }
  std::ranges::move(FindSlowPaths(*lines), std::back_inserter(findings));
  return findings;
}

/// Through the daemon if it takes joins, and otherwise through a private one.
Finding CheckRoundTrip(const std::string& backend, const std::string& socket) {
  const absl::StatusOr<std::string> json = RunProgram(
      {"/proc/self/exe", "bench", "--json", "--socket", socket, "--backend", backend, "--ranks=2",
       "--tokens=4", "--hidden=1024", "--experts=8", "--topk=2", "--iterations=3", "--sms=4"});
  Report report;
  if (!json.ok() || !google::protobuf::util::JsonStringToMessage(*json, &report).ok() ||
      !report.verified()) {
    return {"round trip", Grade::kFailed, json.ok() ? *json : std::string(json.status().message()),
            "mend what has failed above, then read the daemon's log"};
  }
  return {"round trip", Grade::kOk,
          absl::StrFormat("dispatch and combine of 2 ranks on %s, through %s, match the reference",
                          report.device(), socket.empty() ? "a private daemon" : "the daemon")};
}

}  // namespace

Result RunDoctor(const AdminClient& daemon, const AdminOptions& admin,
                 const DoctorOptions& options) {
  const bool needs_gpu = options.backend == EXPERTD_BACKEND_CUDA;
  Findings findings = options.backend == EXPERTD_BACKEND_CPU
                          ? Findings{{"driver", Grade::kSkipped, "the backend is the CPU"}}
                          : CheckGpus(needs_gpu ? Grade::kFailed : Grade::kWarning);
  const bool has_gpu = findings[0].grade == Grade::kOk;
  const std::string backend = kBackendNames[has_gpu ? EXPERTD_BACKEND_CUDA : EXPERTD_BACKEND_CPU];
  const auto add = [&](const Findings& more) {
    findings.insert(findings.end(), more.begin(), more.end());
  };
  const Findings nics = CheckNics({.lockable_bytes = LockableBytes()});
  add(nics);
  if (has_gpu) add(CheckNvlinkDomain());
  add(CheckTransports(backend, options, nics[0].grade != Grade::kSkipped));
  findings.push_back(CheckDaemon(daemon));
  const std::string socket = findings.back().grade == Grade::kOk ? daemon.socket() : "";
  findings.push_back(needs_gpu && !has_gpu ? Finding{"round trip", Grade::kSkipped, "no GPU"}
                                           : CheckRoundTrip(backend, socket));
  if (options.node) {
    const auto gpus = std::ranges::count(findings, "gpu", &Finding::check);
    add(CheckLinks(options, static_cast<int>(gpus), daemon.socket()));
  }

  Diagnosis diagnosis;
  diagnosis.set_healthy(std::ranges::count(findings, Grade::kFailed, &Finding::grade) == 0);
  std::vector<std::vector<std::string>> rows;
  for (const Finding& finding : findings) {
    Diagnosis::Finding& entry = *diagnosis.add_findings();
    entry.set_check(finding.check);
    entry.set_result(kGradeNames[static_cast<int>(finding.grade)]);
    entry.set_detail(finding.detail);
    entry.set_remedy(finding.remedy);
    std::vector<std::string> lead = {entry.result(), finding.check};
    for (const absl::string_view line : absl::StrSplit(finding.detail, '\n')) {
      rows.push_back(std::exchange(lead, {"", ""}));
      rows.back().push_back(PrintableMessage(std::string(line)));
    }
    if (finding.grade >= Grade::kWarning) rows.push_back({"", "", "remedy: " + finding.remedy});
  }
  EXPERTD_RETURN_IF_ERROR(Show(admin.json, diagnosis, FormatTable(rows)));
  return diagnosis.healthy() ? Outcome::kWell : Outcome::kUnwell;
}

}  // namespace expertd::cli
