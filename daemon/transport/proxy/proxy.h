// A transport that proxy threads drive: they post the entries of the board's rings to NICs.
#pragma once

#include "daemon/transport/common/topology.h"
#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/nic.h"

namespace expertd::proxy {

struct Settings {
  enum class Memory { kAuto, kDirect, kBounce };

  /// From the options `prefix`-threads and `prefix`-memory.
  static absl::StatusOr<Settings> From(const TransportOptions& options, const std::string& prefix);

  /// It divides kRingsOfLane, so that each peer belongs to one thread.
  int threads = 1;
  Memory memory = Memory::kAuto;
};

constexpr std::string_view kThreadsHelp = "Proxy threads of each rank: 1 (default), 2 or 4";
constexpr std::string_view kMemoryHelp =
    "How the NIC reaches a window: direct, bounce (through host memory) or auto (default)";

Whereabouts WhereaboutsOf(const TransportContext& context);

/// "a and b": those of `nics` that have a bit in `which`, or all if none has.
std::string NamesOf(const Nics& nics, uint32_t which = 0);

/// Each NIC has settings.threads channels.
absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context,
                                                const Settings& settings, Nics nics);

}  // namespace expertd::proxy
