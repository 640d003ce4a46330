#include "daemon/transport/common/topology.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <numeric>

#include "absl/strings/str_split.h"

namespace expertd {
namespace {

constexpr char kPciDevices[] = "/sys/bus/pci/devices/";
/// The most NICs that a rank takes by default: as many as any cloud gives a GPU.
constexpr size_t kMaxUnasked = 4;

/// Empty if there is no such path.
std::string RealPath(const std::string& path) {
  const std::unique_ptr<char, decltype(&std::free)> real(realpath(path.c_str(), nullptr),
                                                         std::free);
  return real ? real.get() : "";
}

/// An attribute of the device, or of the nearest above it that has one.
std::string Attribute(const std::string& device, const char* name) {
  for (std::string path = RealPath(device); !path.empty(); path.resize(path.rfind('/'))) {
    if (std::string value; std::ifstream(path + "/" + name) >> value) return value;
  }
  return "";
}

struct Position {
  explicit Position(const std::string& device)
      : path(absl::StrSplit(RealPath(device), '/')), numa_node(Attribute(device, "numa_node")) {}

  int Nearness(const Position& other) const {
    const auto shared =
        static_cast<int>(std::ranges::mismatch(path, other.path).in1 - path.begin());
    return 2 * shared + (!numa_node.empty() && numa_node == other.numa_node ? 1 : 0);
  }

  /// The parts of the device's path in sysfs. The last is the PCI address.
  std::vector<std::string> path;
  std::string numa_node;
};

/// The fastest of the NICs nearest to `gpu`, in order of their PCI addresses.
std::vector<size_t> Nearest(std::span<const NicPlace> nics, std::span<const Position> positions,
                            const Position& gpu) {
  const auto merit = [&](size_t nic) {
    return std::pair(gpu.Nearness(positions[nic]), nics[nic].rate);
  };
  std::vector<size_t> nearest(nics.size());
  std::iota(nearest.begin(), nearest.end(), 0);
  const auto best = merit(std::ranges::max(nearest, {}, merit));
  std::erase_if(nearest, [&](size_t nic) { return merit(nic) != best; });
  std::ranges::sort(nearest, {},
                    [&](size_t nic) { return std::pair(positions[nic].path.back(), nic); });
  return nearest;
}

/// The index of the rank's GPU in `gpus`, or gpus.size() if it is not there.
size_t PlaceAmong(std::span<const std::string> gpus, const Whereabouts& whereabouts) {
  return std::ranges::find(gpus, whereabouts.gpu) - gpus.begin();
}

}  // namespace

std::string PciDevice(const std::string& address) {
  return address.empty() ? "" : kPciDevices + address;
}

Whereabouts Whereabouts::Of(const std::string& gpu_address, std::string host, int turn) {
  Whereabouts whereabouts{PciDevice(gpu_address), std::move(host), turn};
  if (gpu_address.empty()) return whereabouts;
  std::error_code ignored;
  for (const auto& device : std::filesystem::directory_iterator(kPciDevices, ignored)) {
    // NVIDIA's display controllers, which include those without a display.
    if (Attribute(device.path(), "vendor") == "0x10de" &&
        Attribute(device.path(), "class").starts_with("0x03")) {
      whereabouts.gpus.push_back(device.path());
    }
  }
  std::ranges::sort(whereabouts.gpus);
  return whereabouts;
}

NamedNics::NamedNics(const std::string& text, const Whereabouts& whereabouts) {
  const std::vector<std::string> lists = absl::StrSplit(text, '/');
  size_t place = PlaceAmong(whereabouts.gpus, whereabouts);
  if (place == whereabouts.gpus.size()) place = whereabouts.turn;
  names = absl::StrSplit(lists[place % lists.size()], ',', absl::SkipEmpty());
  own = lists.size() > 1 && !names.empty();
}

bool NamedNics::Admits(const std::string& nic) const {
  return names.empty() || std::ranges::count(names, nic) != 0;
}

std::vector<size_t> NearestNics(std::span<const NicPlace> nics, const Whereabouts& whereabouts,
                                int count) {
  std::vector<Position> positions;
  for (const NicPlace& nic : nics) positions.emplace_back(nic.device);
  std::vector<size_t> nearest = Nearest(nics, positions, Position(whereabouts.gpu));
  std::vector<std::string> sharers = whereabouts.gpus;
  std::erase_if(sharers, [&](const std::string& gpu) {
    return Nearest(nics, positions, Position(gpu)) != nearest;
  });

  const size_t all = nearest.size();
  const size_t place = PlaceAmong(sharers, whereabouts);
  const bool placed = place < sharers.size();
  size_t share = whereabouts.gpu.empty() ? 1 : placed ? all / sharers.size() : all;
  share = count > 0 ? count : std::clamp<size_t>(share, 1, kMaxUnasked);
  const size_t first = placed ? place * all / sharers.size() : whereabouts.turn * share % all;
  std::ranges::rotate(nearest, nearest.begin() + static_cast<ptrdiff_t>(first));
  nearest.resize(std::min(share, all));
  return nearest;
}

bool HasRdmaNic() {
  return std::ranges::any_of(std::array{"/sys/class/infiniband", "/sys/class/cxi"},
                             [](const char* folder) {
                               std::error_code missing;
                               return !std::filesystem::is_empty(folder, missing) && !missing;
                             });
}

std::string PinNear(pthread_t thread, const std::string& device) {
  std::string list = Attribute(device, "local_cpulist");
  cpu_set_t allowed;
  if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return "";
  cpu_set_t near;
  CPU_ZERO(&near);
  for (const absl::string_view range : absl::StrSplit(list, ',')) {
    int first = 0;
    int last = -1;
    if (std::sscanf(std::string(range).c_str(), "%d-%d", &first, &last) == 1) last = first;
    for (int cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &near);
  }
  CPU_AND(&near, &near, &allowed);
  if (CPU_COUNT(&near) == 0 || pthread_setaffinity_np(thread, sizeof near, &near) != 0) return "";
  return list;
}

}  // namespace expertd
