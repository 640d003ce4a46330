// What transports share in proving their links. At a join or reset each rank greets every rank of
// other nodes with a write between the windows, and waits until the peer's NIC acknowledges it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/net/greeting.h"

namespace expertd {

/// The cause to give for a greeting that has neither finished nor failed by the deadline.
constexpr char kNoAnswer[] = "it does not answer; check the route, the MTU and the firewall";

/// "rank 0 cannot reach rank 9 through NICS: CAUSE"
std::string CannotReach(int rank, int peer, std::string_view nics, std::string_view cause);

/// Whether the daemon has said that the peer is dead, has left or is masked. It owes no answer.
bool IsGoneByBoard(const Board& board, int peer);

/// The peers that a rank greets, and which of them are on its rail: at its own place on their node.
class Rails {
 public:
  static int RailOf(const View& view) { return view.rank - view.first_local(); }

  explicit Rails(const View& view) : own_(RailOf(view)) {}

  void Add(int peer, int rail) { on_own_[peer] = rail == own_; }

  /// The peers, with those of the rank's own rail first. A transport connects them in this order,
  /// so that its first failure tells whether only the other rails fail.
  std::vector<int> InOrder() const;
  /// What to append to the error if `peer` is the first in that order that cannot be connected.
  std::string_view HintFor(int peer) const;

  /// The join's error, from that of each peer whose greeting is lost. There is at least one.
  std::string Explain(const std::map<int, std::string>& ungreeted) const;

 private:
  size_t OnOwnRail() const;

  int own_;
  std::map<int, bool> on_own_;
};

}  // namespace expertd
