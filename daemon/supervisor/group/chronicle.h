#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/admin/event_log.h"
#include "daemon/supervisor/machines/group_state.h"

namespace expertd {

/// Turns changes of a group's state into events. It compares the state with what it has logged, so
/// every daemon logs the same events, however the news reached it. It is not thread-safe.
class Chronicle {
 public:
  Chronicle(const GroupState& state, EventLog& log)
      : state_(state), log_(log), ranks_(state.ranks()), silent_(state.sites()) {}

  /// Call one of these two before Update().
  void Create();
  void Adopt();
  void Update();

 private:
  /// What has been logged about a rank.
  struct Told {
    bool joined = false;
    bool vacant = false;
    bool stopped = false;
    bool engine_lost = false;
    bool slow = false;
    bool timed_out = false;
    bool masked = false;
    bool resetting = false;
  };

  void UpdateNodes();
  void UpdateWorker(int rank);
  void UpdatePart(int rank, bool slow);

  v1::Event About(v1::EventKind kind, const std::string& message) const;
  v1::Event AboutSite(v1::EventKind kind, int site, const std::string& message) const;
  /// `what` continues "rank 2 ...".
  v1::Event AboutRank(v1::EventKind kind, int rank, const std::string& what) const;

  const GroupState& state_;
  EventLog& log_;
  std::vector<Told> ranks_;
  std::vector<bool> silent_;
  /// Empty until Create() or Adopt().
  std::optional<uint64_t> epoch_;
  bool broken_ = false;
  bool ended_ = false;
};

}  // namespace expertd
