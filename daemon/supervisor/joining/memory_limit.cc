#include "daemon/supervisor/joining/memory_limit.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace expertd {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words LinesOf(const std::string& path) {
  Words lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

bool NamesMemory(const std::string& list) {
  return absl::StrContains("," + list + ",", ",memory,");
}

std::optional<MemoryLimit> MachineMemory(const std::string& root) {
  for (const std::string& line : LinesOf(root + "/proc/meminfo")) {
    std::string name;
    uint64_t kib = 0;
    if (std::istringstream(line) >> name >> kib && name == "MemTotal:") {
      return MemoryLimit{kib << 10, "the machine's memory"};
    }
  }
  return std::nullopt;
}

/// The files that hold the limits of this process's control group, and of those above it that it
/// can see, under either version of cgroups.
std::vector<fs::path> LimitFiles(const std::string& root) {
  std::string group_v1, group_v2;
  for (const std::string& line : LinesOf(root + "/proc/self/cgroup")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) group_v2 = fields[2];
    if (NamesMemory(fields[1])) group_v1 = fields[2];
  }
  std::vector<fs::path> files;
  for (const std::string& line : LinesOf(root + "/proc/self/mountinfo")) {
    // ID PARENT DEVICE TOP MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE OPTIONS
    const Words fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool v2 = type == "cgroup2";
    if (!v2 && (type != "cgroup" || !NamesMemory(fields.back()))) continue;
    // A container's mount shows only the part of the tree below TOP.
    const fs::path below = fs::path(v2 ? group_v2 : group_v1).lexically_relative(fields[3]);
    if (below.empty() || *below.begin() == "..") continue;
    const char* name = v2 ? "memory.max" : "memory.limit_in_bytes";
    fs::path folder = root + fields[4];
    files.push_back(folder / name);
    for (const fs::path& part : below) files.push_back((folder /= part) / name);
  }
  return files;
}

}  // namespace

std::optional<MemoryLimit> FindMemoryLimit(const std::string& root) {
  std::optional<MemoryLimit> least = MachineMemory(root);
  for (const fs::path& file : LimitFiles(root)) {
    // A group without a limit has the word "max", or a huge number.
    uint64_t bytes = 0;
    if (std::ifstream(file) >> bytes && (!least || bytes < least->bytes)) {
      least = MemoryLimit{bytes, "the daemon's limit in " + file.string()};
    }
  }
  return least;
}

}  // namespace expertd
