#include "cli/doctor/nics.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

namespace fs = std::filesystem;

/// In order of name; empty if there is no such folder.
std::vector<fs::path> List(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> entries(fs::directory_iterator(folder, ignored), {});
  std::ranges::sort(entries);
  return entries;
}

/// Empty if it cannot be read, as the attributes of an unused GID cannot.
std::string FirstLine(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

/// A RoCE v2 GID that routers forward: one for IPv4 if there is one, and never a link-local one.
std::optional<int> RoutableGid(const fs::path& port) {
  std::optional<int> found;
  const int count = static_cast<int>(List(port / "gids").size());
  for (int index = 0; index < count; ++index) {
    const std::string name = absl::StrCat(index);
    const std::string gid = FirstLine(port / "gids" / name);
    if (FirstLine(port / "gid_attrs/types" / name) != "RoCE v2" || gid.starts_with("fe80"))
      continue;
    if (gid.starts_with("0000:0000:0000:0000:0000:ffff")) return index;
    if (!found) found = index;
  }
  return found;
}

void CheckPort(const std::string& name, const fs::path& port, Findings& findings) {
  const std::string state = FirstLine(port / "state");
  const std::string layer = FirstLine(port / "link_layer");
  if (!absl::StrContains(state, "ACTIVE")) {
    findings.push_back({"nics", Grade::kWarning, absl::StrCat(name, " is not active (", state, ")"),
                        layer == "InfiniBand"
                            ? "check its cable, and that a subnet manager runs"
                            : "check its cable, and bring its interface up with `ip link set`"});
    return;
  }
  findings.push_back({"nics", Grade::kOk,
                      absl::StrCat(name, " is active: ", layer, ", ", FirstLine(port / "rate"))});
  if (layer != "Ethernet") return;
  if (const std::optional<int> gid = RoutableGid(port)) {
    findings.push_back({"gids", Grade::kOk,
                        absl::StrCat(name, " has the RoCE v2 GID ", *gid, ", ",
                                     FirstLine(port / "gids" / absl::StrCat(*gid)))});
  } else {
    findings.push_back({"gids", Grade::kWarning, name + " has no routable RoCE v2 GID",
                        "give its interface an IP address, in the daemon's network namespace"});
  }
}

}  // namespace

Findings CheckNics(const NicFacts& facts) {
  const std::vector<fs::path> nics = List(facts.sysfs);
  if (nics.empty()) {
    return {{"nics", Grade::kSkipped, "there is no RDMA device, so rows go between nodes over TCP"},
            {"gids", Grade::kSkipped, "there is no RDMA device"},
            {"locked memory", Grade::kSkipped, "only RDMA needs it"}};
  }
  Findings findings;
  for (const fs::path& nic : nics) {
    for (const fs::path& port : List(nic / "ports")) {
      CheckPort(absl::StrCat(nic.filename().string(), " port ", port.filename().string()), port,
                findings);
    }
  }
  if (List(facts.devices).empty()) {
    findings.push_back({"nics", Grade::kFailed, facts.devices.string() + " is missing or empty",
                        "run `modprobe ib_uverbs`, and give a container that folder as a device"});
  }
  if (facts.lockable_bytes == std::numeric_limits<uint64_t>::max()) {
    findings.push_back({"locked memory", Grade::kOk, "no limit"});
  } else {
    findings.push_back({"locked memory", Grade::kWarning,
                        absl::StrCat("the limit is ", FormatBytes(facts.lockable_bytes),
                                     ", and a NIC cannot register more host memory than that"),
                        "start the daemon with `ulimit -l unlimited`, LimitMEMLOCK=infinity or the "
                        "capability IPC_LOCK"});
  }
  return findings;
}

Findings FindSlowPaths(const std::string& probe_lines) {
  const std::vector<absl::string_view> lines = absl::StrSplit(probe_lines, '\n');
  const bool has_verbs = std::ranges::any_of(
      lines, [](absl::string_view line) { return absl::StartsWith(line, "verbs\tworks\t"); });
  Findings findings;
  for (absl::string_view line : lines) {
    if (!absl::ConsumePrefix(&line, has_verbs ? "verbs\twarns\t" : "fabric\twarns\t")) continue;
    findings.push_back(
        {"slow path", Grade::kWarning, std::string(line),
         "InfiniBand and RoCE need `transport verbs` to work, and dma-buf or nvidia-peermem; EFA "
         "and Slingshot need the vendor's libfabric, and libcudart.so where it finds it"});
  }
  return findings;
}

Findings CheckNvlinkDomain(const fs::path& channels) {
  if (List(channels).empty()) return {};
  return {{"nvlink between hosts", Grade::kWarning,
           "the GPUs seem to have NVLink to other hosts, which expertd does not use",
           "expect rows between hosts at the NICs' speed, or keep each group on one host"}};
}

}  // namespace expertd::cli
