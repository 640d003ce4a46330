#pragma once

#include <ostream>

#include "expertd/expertd.h"

namespace expertd::test {

/// One instance of the suite.
struct Mode {
  expertd_backend backend;
  expertd_placement placement;
  expertd_entry entry;
  /// Whether the group has room to stage the buffers that its engines cannot see.
  bool staged = false;

  bool cuda() const { return backend == EXPERTD_BACKEND_CUDA; }
  bool doorbell() const { return entry == EXPERTD_ENTRY_DOORBELL; }
  /// Whether commands run in the engine, which sees only the heap and registered buffers.
  bool in_engine() const { return placement == EXPERTD_PLACEMENT_DAEMON || !doorbell(); }
  bool takes_any_memory() const { return staged || !in_engine(); }
};

/// As in "cuda_daemon_doorbell".
inline std::ostream& operator<<(std::ostream& out, const Mode& mode) {
  return out << (mode.cuda() ? "cuda" : "cpu")
             << (mode.placement == EXPERTD_PLACEMENT_DAEMON ? "_daemon" : "_inline")
             << (mode.doorbell() ? "_doorbell" : "_grpc") << (mode.staged ? "_staged" : "");
}

}  // namespace expertd::test
