#include "daemon/probe.h"
#include "daemon/transport/kinds.h"

#include <algorithm>
#include <array>
#include <iostream>

namespace expertd {
namespace {

void Print(const TransportKind& kind, const char* verdict, std::string detail) {
  std::ranges::replace(detail, '\n', ' ');
  std::cout << kind.name << '\t' << verdict << '\t' << detail << std::endl;
}

/// Opens the transport on the smallest window, which shows whether a NIC can reach one.
absl::Status Rehearse(const TransportKind& kind, Backend& backend,
                      const TransportOptions& options) {
  const WindowLayout layout{.ranks = 2, .slot_bytes = kMinSlotBytes, .nodes = 2};
  EXPERTD_ASSIGN_OR_RETURN(const Fd window, backend.CreateShared(layout.bytes()));
  EXPERTD_ASSIGN_OR_RETURN(const Mapping mapping,
                           backend.MapShared(std::array{window.get()}, layout.bytes()));
  const auto board = std::make_unique<Board>();
  const View view{mapping.get(), layout.bytes(), layout, 0, board.get(), 0, 1};
  const auto warn = [&](const std::string& warning) { Print(kind, "warns", warning); };
  return kind.open({backend, view, *board, window.get(), options, "", {}, {}, warn}).status();
}

}  // namespace

absl::Status PrintProbes(BackendKind backend_kind, const TransportOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const auto backend, Backend::Open(backend_kind));
  for (const TransportKind& kind : TransportKinds()) {
    const absl::StatusOr<std::string> found = kind.probe(*backend, options);
    absl::Status status = found.status();
    // Opening only adds warnings of slow paths, and kernel-driven transports have no such path.
    if (status.ok() && !kind.needs_daemon_placement) status = Rehearse(kind, *backend, options);
    Print(kind, status.ok() ? "works" : "fails",
          status.ok() ? *found : std::string(status.message()));
  }
  return absl::OkStatus();
}

}  // namespace expertd
