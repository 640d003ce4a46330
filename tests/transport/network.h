// The ways in which the tests open a transport.
#pragma once

#include "tests/transport/fabric_model/model.h"
#include "tests/transport/fake_gpu.h"
#include "tests/transport/rig.h"
#include "tests/transport/unruly_nic.h"

namespace expertd::test {

struct Way {
  std::string name;
  /// `fabric` or `verbs`
  std::string kind;
  /// Ranks take these in turn.
  std::vector<TransportOptions> options = {{}};
  bool reorders = false;
  /// Whether the transport takes the window for a GPU's, which only the stand-in's NICs can reach.
  bool gpu = false;
  /// How often each rank opens its NICs, and whether they pass for ordered ones. Ranks take the
  /// counts in turn.
  std::vector<int> copies = {1};
  bool ordered = false;

  bool needs_rdma() const { return name.starts_with("rdma"); }
  bool needs_stand_in() const { return name.starts_with("modelled"); }
};

inline std::ostream& operator<<(std::ostream& out, const Way& way) { return out << way.name; }

std::vector<Way> Ways();
Way WayNamed(std::string_view name);
/// Whether this runs under scripts/soft-roce.
bool HasSoftRoce();
/// Null unless libfabric is the stand-in. Its providers then take a fake GPU's context for CUDA's.
fabric::Model* FabricModel();

/// What an H200 reports, at an address that no machine has.
inline const NicAccess kDirectGpu = {.gpu = 0,
                                     .pci_address = "ffff:ff:1f.7",
                                     .dma_buf = true,
                                     .ordering = NicAccess::Ordering::kOwner,
                                     .can_flush = true};

/// Opens transports in one way, and outlives them.
struct Network {
  explicit Network(const Way& way)
      : Network(way, way.needs_stand_in() ? kDirectGpu : NicAccess{.gpu = 0, .direct = false}) {}
  Network(Way way, NicAccess access);

  /// The transport as the engine opens it, unless the way reorders.
  Opener opener();
  /// The transport over a NIC that obeys `mischief`.
  Opener unruly_opener();

  Way way;
  FakeGpu gpu;
  Mischief mischief;

 private:
  TransportContext Adapt(const TransportContext& context);
};

}  // namespace expertd::test
