#pragma once

#include <atomic>
#include <chrono>

#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/receiver.h"

namespace expertd::proxy {

/// The links of one proxy thread: it moves their traffic through the channels, and judges when one
/// is dead. Only that thread calls it, unless a method says otherwise.
class Links {
 public:
  /// A link's time runs in calls of Tick(), so that a pause of this process is nobody's fault.
  static constexpr std::chrono::milliseconds kTick{20};

  class Listener {
   public:
    /// `peer` is the rank itself if nothing more can leave it. `nics` has a bit for each NIC that
    /// is to blame, or none if that is not known.
    virtual void OnLost(int peer, uint32_t nics, const std::string& cause) = 0;
    virtual void OnNews(int nic, const std::string& news) = 0;

   protected:
    ~Listener() = default;
  };

  /// `channels` has one for each NIC.
  Links(std::vector<Channel*> channels, WindowAccess access, Listener& listener);
  Links(const Links&) = delete;

  void Add(int peer, bool peer_bounces, size_t stripes);
  std::span<Channel* const> channels() const { return channels_; }
  const std::vector<int>& peers() const { return peers_; }

  /// Has each peer acknowledge a greeting, which no counter counts.
  void Greet();
  /// Returns false if the peer's queue is full. What goes to a masked or lost peer is dropped.
  bool Request(int peer, const Note& request);
  /// See Sender.
  uint64_t Fence(int peer);
  bool Done(int peer, uint64_t fence) const { return links_[peer]->sender.Done(fence); }

  // Each returns whether it did anything.
  bool Receive();
  bool Send();
  /// Loses the links that have been silent for `patience`.
  void Tick(std::chrono::nanoseconds patience);
  /// Loses the links that have yet to acknowledge something.
  void LoseUnfinished(const std::string& cause);
  /// Stops all traffic of the rank.
  void Halt(const std::string& cause, uint32_t nics = 0);

  /// Whether a channel has refused writes, which Send() will offer again.
  bool refused() const { return !active_.empty(); }
  /// A peer that has yet to acknowledge something, or -1.
  int unfinished() const;
  /// Whether an acknowledgement or another write has yet to leave for a peer that is not lost.
  bool sending() const;
  /// Any thread may ask.
  LinkCounters counters(int peer) const;

 private:
  struct Link {
    Link(WindowAccess& access, int peer, bool peer_bounces, std::span<Channel* const> channels)
        : peer(peer),
          sender(access, peer, peer_bounces, channels),
          receiver(access, peer, sender) {}

    const int peer;
    Sender sender;
    Receiver receiver;
    bool active = false;
    bool lost = false;
    /// Ticks for which sender.acknowledged() has stood at `heard` while more was due.
    int64_t silence = 0;
    uint64_t heard = kFirstNumber;
    LinkCounters counters;
  };

  void Activate(Link& link);
  void Lose(Link& link, const std::string& cause, uint32_t nics);
  void Settle();
  void PassOnNews();

  const std::vector<Channel*> channels_;
  WindowAccess access_;
  Listener& listener_;
  /// By rank, and null for those that are not this thread's.
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<int> peers_;
  /// Those for which Send() may have work.
  std::vector<Link*> active_;
  /// By NIC.
  std::vector<Events> events_;
  bool halted_ = false;
};

}  // namespace expertd::proxy
