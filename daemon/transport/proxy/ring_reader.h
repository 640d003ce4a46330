#pragma once

#include <deque>

#include "daemon/transport/proxy/links.h"

namespace expertd::proxy {

/// The proxy's end of one ring. It checks every entry, and trusts only the starting position.
class RingReader {
 public:
  RingReader(const View& view, Board& board, int index, Links& links);

  /// Hands a batch of entries to the links. Returns whether there were any.
  bool Take();
  /// Completes each quiet request whose earlier traffic has been acknowledged.
  void EndQuiets();

  /// Whether an entry is ready, other than one on which Take() has stalled.
  bool has_entry() const { return !stalled_ && published(); }
  /// See WakeProxy().
  void SetAsleep(bool asleep);

 private:
  struct Quiet {
    uint64_t number;
    /// Peers, and how many requests each must have acknowledged.
    std::vector<std::pair<int, uint64_t>> fences;
  };

  bool published() const;
  bool Obey(const RingEntry& entry);
  bool StartQuiet();

  const View view_;
  const int index_;
  NetRing& ring_;
  Links& links_;
  uint64_t next_;
  bool stalled_ = false;
  std::deque<Quiet> quiets_;
};

}  // namespace expertd::proxy
