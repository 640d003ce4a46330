// The machine's PCI topology. A device is named by its folder in sysfs, or by a link to that.
#pragma once

#include <pthread.h>

#include <span>
#include <string>
#include <vector>

namespace expertd {

/// The most connections that a link is striped over, and so the most NICs of a rank.
constexpr int kMaxStripes = 8;

/// Empty for an empty address.
std::string PciDevice(const std::string& address);

/// The location of the rank for which NICs are chosen.
struct Whereabouts {
  /// On this machine. `gpu_address` is as in NicAccess.
  static Whereabouts Of(const std::string& gpu_address, std::string host = "", int turn = 0);

  /// The rank's GPU, or nothing.
  std::string gpu;
  /// The daemon's address.
  std::string host;
  /// The rank's index on its node. It is used only if the GPU's location is unknown.
  int turn = 0;
  /// All GPUs of the machine, in order of their PCI addresses.
  std::vector<std::string> gpus;
};

/// The NICs that an operator names: "a,b" for all ranks to choose from, or "a,b/c,d" with a list
/// for each GPU, all of which the GPU's rank uses.
struct NamedNics {
  NamedNics(const std::string& text, const Whereabouts& whereabouts);

  bool Admits(const std::string& nic) const;

  std::vector<std::string> names;
  bool own = false;
};

struct NicPlace {
  std::string device;
  /// In any one unit, or 0 if it is not known.
  double rate = 0;
};

/// The indices of the NICs that a rank uses; at least one. The nearest NICs share the longest PCI
/// path with the GPU, or failing that its NUMA node. GPUs with the same nearest NICs divide the
/// fastest of those among them, unless `count` says how many to take.
std::vector<size_t> NearestNics(std::span<const NicPlace> nics, const Whereabouts& whereabouts,
                                int count = 0);

/// Whether the kernel has an InfiniBand, RoCE, EFA or Slingshot device, in whatever state.
bool HasRdmaNic();

/// Restricts `thread` to those of its CPUs that are local to `device`. Returns the device's list of
/// CPUs, or "" if the affinity is unchanged.
std::string PinNear(pthread_t thread, const std::string& device);

}  // namespace expertd
