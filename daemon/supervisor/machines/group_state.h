#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/status.h"
#include "expertd/v1/admin.pb.h"
#include "expertd/v1/peer.pb.h"
#include "kernels/protocol/wait.h"

namespace expertd {

/// Each node's first rank, and then the number of ranks.
std::vector<int> NodeStarts(const v1::Table& table);

/// What one daemon knows of a group. Each daemon is the authority on its own ranks, and tells every
/// other the whole of what it knows whenever that changes. So no message matters once a later one
/// has come, and none needs a coordinator. It touches no process, and is not thread-safe.
class GroupState {
 public:
  /// Epochs count in steps of this, and each site has its own numbers within a step.
  static constexpr uint64_t kEpochStep = kMaxRanks;

  /// What has been heard of another site.
  struct Contact {
    uint64_t version = 0;
    /// When its last report came, or since when one has been expected.
    absl::Time heard;
    bool ever_heard = false;
    /// Why it does not answer; empty if it does.
    std::string silence;
    std::vector<v1::Finding> complaints;
    std::vector<int> slow;
  };

  /// `site` is this daemon's.
  GroupState(v1::Table table, int site, absl::Time now);
  /// Goes on from the last report of an earlier supervisor.
  void Restore(const v1::Report& report, const v1::GroupEvents& events);

  const v1::Table& table() const { return table_; }
  const std::string& name() const { return table_.terms().group(); }
  int ranks() const { return table_.site_of_size(); }
  int sites() const { return table_.sites_size(); }
  int own_site() const { return site_; }
  int site_of(int rank) const { return table_.site_of(rank); }
  bool is_own(int rank) const { return site_of(rank) == site_; }
  const std::vector<int>& node_starts() const { return node_starts_; }
  int node_of(int rank) const;
  bool masks() const { return table_.terms().policy() == v1::POLICY_MASK; }
  const v1::Epoch& epoch() const { return epoch_; }
  const v1::Orders& orders() const { return orders_; }
  v1::GroupEvents& events() { return events_; }
  const v1::GroupEvents& events() const { return events_; }

  const v1::RankReport& rank(int rank) const { return ranks_[rank]; }
  v1::Stage stage(int rank) const { return ranks_[rank].stage(); }
  /// For one of this site's. A change that peers must hear of needs Touch().
  v1::RankReport& own_rank(int rank) { return ranks_[rank]; }
  void SetStage(int rank, v1::Stage stage, absl::string_view reason = "");
  /// Grows with each change that peers must hear of.
  uint64_t revision() const { return revision_; }
  void Touch() { ++revision_; }

  /// This site's own holds its complaints and slow ranks.
  Contact& contact(int site) { return contacts_[site]; }
  const Contact& contact(int site) const { return contacts_[site]; }
  bool silent(int rank) const { return !contacts_[site_of(rank)].silence.empty(); }

  bool absent(int rank) const { return absent_[rank]; }
  /// Whether the rank takes part in the epoch, as far as its own daemon has said.
  bool active(int rank) const { return !absent(rank) && stage(rank) <= v1::STAGE_RUNNING; }
  /// Whether it is certain to post nothing more that counts in this epoch.
  bool gone(int rank) const { return !active(rank); }
  /// Whether it is absent from the epoch, or is to be masked in it.
  bool excluded(int rank) const { return absent(rank) || accusation(rank) != nullptr; }
  /// Whether the group goes on without it, other than while it waits for a reset it has asked for.
  bool masked(int rank) const;
  bool barred(int rank) const;
  /// Under the policy `mask`: why it is to be masked, or null.
  const v1::Finding* accusation(int rank) const;
  /// Under the policy `fail`: what has broken the group, or null.
  const v1::Finding* verdict() const;
  /// Whether another daemon has taken this one's place.
  bool superseded() const { return superseded_; }
  /// Whether no worker is left that could reset the group.
  bool deserted() const;
  /// As in "node gpu-2, pid 811".
  std::string Describe(int rank) const;
  /// As in "rank 5 (node gpu-2, pid 811)".
  std::string Name(int rank) const;

  /// Returns whether it is news.
  bool Add(const v1::Finding& finding);
  /// Applies `change` to the orders.
  template <class Change>
  void Order(uint64_t stamp, Change change) {
    change(orders_);
    orders_.set_stamp(stamp);
    Touch();
  }
  /// Goes without the accused ranks whose daemons cannot confirm that they have told them.
  void WriteOffSilent();
  /// Begins the next epoch, if the time has come and it is for this site to do so.
  void BeginEpochIfDue();
  /// Gives a site to another daemon.
  void Replace(int site, const v1::Site& successor, absl::Time now);
  /// Notes that a site has none of its ranks any more.
  void Vacate(int site, absl::string_view reason);
  void SetOwnAddress(const std::string& address) {
    table_.mutable_sites(site_)->set_address(address);
  }

  v1::Report MakeReport();
  /// Takes in a report on this group. Returns false if that is malformed or outdated.
  bool Merge(const v1::Report& report, absl::Time now);

 private:
  bool WellFormed(const v1::Report& report) const;
  void Enter(const v1::Epoch& epoch);
  /// Only those that the epoch began without are absent then.
  void ForgetFindings();
  /// Whether this site goes without all the ranks of another.
  bool Shuns(int site) const;
  /// Whether the part of the group that the report's sender goes on with is to prevail over this
  /// one.
  bool Outweighs(const v1::Report& report) const;

  v1::Table table_;
  const int site_;
  const std::vector<int> node_starts_;
  std::vector<v1::RankReport> ranks_;
  std::vector<Contact> contacts_;
  v1::Epoch epoch_;
  std::vector<bool> absent_;
  /// By the rank at fault.
  std::map<int, v1::Finding> findings_;
  v1::Orders orders_;
  v1::GroupEvents events_;
  uint64_t revision_ = 1;
  uint64_t version_ = 0;
  bool superseded_ = false;
};

inline uint64_t NextStamp(uint64_t last) {
  return std::max<uint64_t>(last + 1, absl::ToUnixMicros(absl::Now()));
}

inline Fault FaultOf(const v1::Finding& finding) {
  return Revocation{finding.revocation()}.fault();
}

inline v1::Finding MakeFinding(Revocation revocation, const std::string& detail) {
  v1::Finding finding;
  finding.set_revocation(revocation.word);
  finding.set_detail(detail);
  return finding;
}

}  // namespace expertd
