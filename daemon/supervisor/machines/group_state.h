#pragma once

#include <bitset>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "expertd/v1/admin.pb.h"
#include "expertd/v1/peer.pb.h"
#include "kernels/protocol/wait.h"

namespace expertd {

using RankSet = std::bitset<kMaxRanks>;

inline RankSet AbsentFrom(const v1::Epoch& epoch) {
  RankSet absent;
  for (const int rank : epoch.absent()) absent[rank] = true;
  return absent;
}

/// How many ranks a group with these terms starts with.
inline int InitialRanks(const v1::JoinRequest& terms) {
  return terms.initial_ranks() == 0 ? terms.ranks() : terms.initial_ranks();
}

/// Each node's first rank, and then the number of ranks.
std::vector<int> NodeStarts(const v1::Table& table);

/// What one daemon knows of a group. Each daemon is the authority on its own ranks, and a report
/// holds all that it has to say. So no message matters once a later one has come.
///
/// Each change notes who must hear of it. A daemon tells all others of its own ranks. Findings,
/// which many daemons reach at once, go to the accused's daemon and to the hub (see hub()), and
/// only the hub passes them on. So masking a rank takes messages linear in the number of daemons.
class GroupState {
 public:
  /// Epoch numbers advance in steps of this. Each site has its own number within a step, so two
  /// sites never begin the same epoch.
  static constexpr uint64_t kEpochStep = kMaxRanks;

  struct Silence {
    /// When the first call began that has had no answer.
    absl::Time since;
    std::string why;
  };

  /// What has been heard from a site. This site's own entry has only its complaints and slow ranks.
  struct Contact {
    uint64_t version = 0;
    /// When its last report came, or since when one has been expected.
    absl::Time heard;
    bool ever_heard = false;
    /// Whether the site has been given to a new daemon, which has not reported yet.
    bool awaited = false;
    std::optional<Silence> silence;
    /// The site's side(), as of its last report.
    RankSet side;
    std::vector<v1::Finding> complaints;
    std::vector<int> slow;
  };

  /// The stop or the loss of a rank, which may block other workers outside expertd's operations.
  struct Setback {
    int rank;
    /// When its worker was last seen to run.
    absl::Time since;
    /// When it was lost, or else last seen stopped while it took part.
    absl::Time until;
  };

  /// `site` is this daemon's.
  GroupState(v1::Table table, int site, absl::Time now);

  // The table.

  const v1::Table& table() const { return table_; }
  const std::string& name() const { return table_.terms().group(); }
  int ranks() const { return table_.site_of_size(); }
  int sites() const { return table_.sites_size(); }
  int own_site() const { return site_; }
  int site_of(int rank) const { return table_.site_of(rank); }
  /// Whether another daemon holds the site. A site of ranks that start absent may have none yet.
  bool is_peer(int site) const { return site != site_ && !table_.sites(site).unclaimed(); }
  bool is_own(int rank) const { return site_of(rank) == site_; }
  const std::vector<int>& ranks_of(int site) const { return ranks_of_[site]; }
  const std::vector<int>& own_ranks() const { return ranks_of_[site_]; }
  const std::vector<int>& node_starts() const { return node_starts_; }
  int nodes() const { return static_cast<int>(node_starts_.size()) - 1; }
  int node_of(int rank) const;
  bool masks() const { return masks_; }
  /// As in "node gpu-2, pid 811".
  std::string Describe(int rank) const;
  /// As in "rank 5 (node gpu-2, pid 811)".
  std::string Name(int rank) const;

  /// Gives a site to another daemon. If the site is this daemon's own, the group ends here.
  void Replace(int site, const v1::Site& successor, absl::Time now);
  void SetAddress(int site, const std::string& address);
  /// Whether another daemon has taken this one's place.
  bool superseded() const { return superseded_; }
  /// Whether the group can never run here again.
  bool ended() const { return ended_; }
  void End();

  // The ranks.

  const v1::RankReport& rank(int rank) const { return ranks_[rank]; }
  v1::Stage stage(int rank) const { return ranks_[rank].stage(); }
  /// Whether the epoch began without the rank.
  bool left_out(int rank) const { return left_out_[rank]; }
  /// Whether the epoch began without the rank, or WriteOff() has dropped it since.
  bool absent(int rank) const { return absent_[rank]; }
  /// Whether the rank takes part in the epoch, as far as its own daemon has said.
  bool active(int rank) const { return !absent(rank) && stage(rank) <= v1::STAGE_RUNNING; }
  /// Whether the rank is certain to post nothing more that counts in this epoch.
  bool gone(int rank) const { return !active(rank); }
  /// Whether the rank is absent from the epoch, or is to be masked in it.
  bool excluded(int rank) const { return absent(rank) || (masks_ && accused_[rank]); }
  /// Whether the group started without the rank, and no worker has come yet. That is no fault.
  bool unused(int rank) const { return ranks_[rank].absence() == v1::ABSENCE_NOT_YET; }
  /// Whether the group goes on without the rank. A rank that only waits for a reset that it has
  /// called itself does not count.
  bool masked(int rank) const;
  /// Whether its worker's process is stopped.
  bool stopped(int rank) const {
    return ranks_[rank].has_stopped_ms() && stage(rank) != v1::STAGE_VACANT;
  }
  /// Whether the rank is healthy, and is to be masked only because another rank has blocked it.
  bool bystander(int rank) const;
  bool barred(int rank) const { return barred_[rank]; }
  bool silent(int rank) const { return contacts_[site_of(rank)].silence.has_value(); }
  /// Whether the rank waits for the next epoch, and may take part in it.
  bool asks(int rank) const {
    return stage(rank) == v1::STAGE_WAITING && !barred(rank) && !silent(rank);
  }
  /// This site's side of any partition: the ranks that run, or that have come straight from running
  /// to wait for a reset, and whose daemons answer.
  const RankSet& side() const;
  /// The site that relays findings: that of the lowest rank in side(), or else this one.
  int hub() const;

  /// The next three are for this site's ranks.
  void SetStage(int rank, v1::Stage stage);
  /// `stage` is STAGE_OUT or STAGE_VACANT, and `reason` continues "rank 2 ...".
  void SetAbsent(int rank, v1::Stage stage, v1::Absence absence, absl::string_view reason);
  template <class Change>
  void Edit(int rank, Change change) {
    change(ranks_[rank]);
    Announce();
  }
  /// For updating board readings. Unlike Edit() it tells no peer, as peers ask when they need them.
  v1::RankReport& readings(int rank) { return ranks_[rank]; }
  /// Records another site's report on one of that site's ranks.
  void Learn(const v1::RankReport& report);
  /// Notes that another site has none of its ranks any more.
  void Vacate(int site, absl::string_view reason);

  // The epoch, and what has gone wrong in it.

  const v1::Epoch& epoch() const { return epoch_; }
  uint64_t latest_epoch() const { return latest_epoch_; }
  void NoteEpoch(uint64_t number) { latest_epoch_ = std::max(latest_epoch_, number); }
  /// Goes on to a later epoch.
  void Enter(const v1::Epoch& epoch);
  /// Takes another side's epoch, which puts this site's ranks out and drops its findings.
  void Yield(const v1::Epoch& epoch);

  /// By the rank at fault.
  const std::map<int, v1::Finding>& findings() const { return findings_; }
  /// Under the policy `mask`: why the rank is to be masked, or null.
  const v1::Finding* accusation(int rank) const;
  /// Under the policy `fail`: what has broken the group, or null.
  const v1::Finding* verdict() const;
  /// Returns whether the finding is new. One against a bystander gives way to any other.
  bool Add(const v1::Finding& finding);
  /// Marks a rank absent without waiting for its silent daemon to confirm that it is out.
  void WriteOff(int rank);

  /// The epoch's latest loss of a rank by a fault, and its latest stop of an active rank.
  const std::optional<Setback>& last_loss() const { return last_loss_; }
  const std::optional<Setback>& last_stop() const { return last_stop_; }
  /// Called after each change, and at each tick.
  void NoteSetbacks(absl::Time now);

  const v1::Orders& orders() const { return orders_; }
  /// Ignores orders that are no newer than the present ones.
  void TakeOrders(const v1::Orders& orders);
  v1::GroupEvents& events() { return events_; }
  const v1::GroupEvents& events() const { return events_; }

  // The other sites.

  const Contact& contact(int site) const { return contacts_[site]; }
  /// Called at each tick and for each report, so that a gap shows that this supervisor was held up.
  void NoteTime(absl::Time now);
  /// The end of the last such gap.
  absl::Time awake_since() const { return awake_since_; }
  /// Whether the site has never reported, or not since this supervisor was last stalled.
  bool outdated(int site) const;
  void Hear(int site, uint64_t version, const RankSet& side, absl::Time now);
  void SetSilence(int site, std::optional<Silence> silence);
  void SetComplaints(int site, std::vector<v1::Finding> complaints);
  /// The active ranks for which any site has recently reported long waits.
  RankSet slow() const;
  void SetSlow(int site, std::vector<int> ranks) { contacts_[site].slow = std::move(ranks); }

  // Which sites must hear of which changes.

  /// Counts the changes to which the local machines must react.
  uint64_t changes() const { return changes_; }
  /// Grows with each change that some site must hear of.
  uint64_t revision() const { return revision_; }
  /// The revision that `site` must be sent.
  uint64_t owed(int site) const;
  uint64_t owed_to_all() const { return owed_to_all_; }
  void Announce() { owed_to_all_ = Revise(); }
  void Tell(int site) { owed_to_[site] = Revise(); }
  /// A number for a report, above that of any earlier one.
  uint64_t NextVersion() { return ++version_; }

  // Checkpoints.

  /// Returns whether a checkpoint is due, and clears the flag. The caller must then save one.
  bool TakeUnsaved() { return std::exchange(unsaved_, false); }
  /// Goes on from the checkpoint of an earlier supervisor.
  void Restore(const v1::Report& report, const v1::GroupEvents& events);

 private:
  uint64_t Revise();
  void SetEpoch(const v1::Epoch& epoch);
  bool IsLost(int rank) const;
  /// Whether a report is from before the last stall, or so soon after it that it may have waited in
  /// the socket.
  bool IsBacklog(absl::Time heard) const;

  v1::Table table_;
  const int site_;
  const bool masks_;
  const std::vector<int> node_starts_;
  std::vector<std::vector<int>> ranks_of_;
  bool superseded_ = false;
  bool ended_ = false;

  std::vector<v1::RankReport> ranks_;
  v1::Epoch epoch_;
  uint64_t latest_epoch_ = 0;
  uint64_t highest_entered_ = 0;
  RankSet left_out_;
  RankSet absent_;
  std::map<int, v1::Finding> findings_;
  RankSet accused_;
  /// The ranks whose loss has been noted.
  RankSet lost_;
  std::optional<Setback> last_loss_;
  std::optional<Setback> last_stop_;
  v1::Orders orders_;
  RankSet barred_;
  v1::GroupEvents events_;
  std::vector<Contact> contacts_;

  uint64_t changes_ = 1;
  uint64_t revision_ = 1;
  uint64_t owed_to_all_ = 1;
  uint64_t owed_to_hub_ = 0;
  std::vector<uint64_t> owed_to_;
  uint64_t version_ = 0;
  bool unsaved_ = true;
  absl::Time last_noted_;
  absl::Time awake_since_ = absl::InfinitePast();

  /// side() and hub(), as of `side_changes_`.
  mutable RankSet side_;
  mutable int hub_ = 0;
  mutable uint64_t side_changes_ = 0;
};

/// The tag in an epoch's handles. It differs between groups, and between a group's epochs.
uint32_t OriginOf(const v1::Table& table, uint64_t epoch);

inline bool HasAddress(v1::Stage stage) {
  return stage == v1::STAGE_PREPARED || stage == v1::STAGE_CONNECTED;
}

inline bool IsDeath(v1::Absence absence) {
  return absence == v1::ABSENCE_WORKER_LOST || absence == v1::ABSENCE_ENGINE_LOST ||
         absence == v1::ABSENCE_NODE_LOST;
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
