// Where devices lie in the machine. A device is its folder in sysfs, or a link to that.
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

/// Whom NICs are chosen for.
struct Whereabouts {
  /// On this machine. `gpu_address` is as in NicAccess.
  static Whereabouts Of(const std::string& gpu_address, std::string host = "", int turn = 0);

  /// The rank's GPU, or nothing.
  std::string gpu;
  /// The daemon's address.
  std::string host;
  /// The rank's place on its node. It counts only where the GPU's place is not known.
  int turn = 0;
  /// All GPUs of the machine, in order of their PCI addresses.
  std::vector<std::string> gpus;
};

/// The NICs that an operator names: "a,b" for all ranks to choose from, or "a,b/c,d" with a list
/// for each GPU, which its rank takes whole.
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

/// The indices of the NICs that a rank uses, of which there is at least one. The nearest share most
/// of their path through the PCI tree with the GPU, or failing that its NUMA node. The GPUs that
/// have the same nearest NICs divide the fastest of them, unless `count` says how many to take.
std::vector<size_t> NearestNics(std::span<const NicPlace> nics, const Whereabouts& whereabouts,
                                int count = 0);

/// Whether the kernel has an InfiniBand, RoCE, EFA or Slingshot device, in whatever state.
bool HasRdmaNic();

/// Keeps `thread` on those of its CPUs that are local to `device`. Returns the device's list of
/// CPUs, or nothing if the thread is left as it was.
std::string PinNear(pthread_t thread, const std::string& device);

}  // namespace expertd
