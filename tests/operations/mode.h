#pragma once

#include <ostream>

#include "expertd/expertd.h"

namespace expertd::test {

/// One instance of the suite.
struct Mode {
  expertd_backend backend;
  expertd_placement placement;
  expertd_entry entry;
  /// Whether ordinary buffers are of a kind that cannot be shared with the engine.
  bool staged = false;

  bool cuda() const { return backend == EXPERTD_BACKEND_CUDA; }
  bool doorbell() const { return entry == EXPERTD_ENTRY_DOORBELL; }
  /// Whether commands run in the engine.
  bool in_engine() const { return placement == EXPERTD_PLACEMENT_DAEMON || !doorbell(); }
};

/// As in "cuda_daemon_doorbell".
inline std::ostream& operator<<(std::ostream& out, const Mode& mode) {
  return out << (mode.cuda() ? "cuda" : "cpu")
             << (mode.placement == EXPERTD_PLACEMENT_DAEMON ? "_daemon" : "_inline")
             << (mode.doorbell() ? "_doorbell" : "_grpc") << (mode.staged ? "_staged" : "");
}

}  // namespace expertd::test
