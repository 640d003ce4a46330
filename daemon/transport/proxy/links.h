#pragma once

#include <atomic>
#include <chrono>

#include "daemon/transport/common/transport.h"
#include "daemon/transport/proxy/receiver.h"

namespace expertd::proxy {

/// The links of one proxy thread. It moves their traffic through the channels, and decides when a
/// link is dead. Only that thread calls it, unless a method says otherwise.
class Links {
 public:
  /// Link timeouts count calls of Tick(), so that a pause of this process times no peer out.
  static constexpr std::chrono::milliseconds kTick{20};

  class Listener {
   public:
    /// `peer` is the rank itself if it can no longer send at all. `nics` has a bit for each NIC at
    /// fault, or none if that is not known.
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

  /// Sends each peer a test write that it must acknowledge. The link counters leave it out.
  void Greet();
  /// Returns false if the peer's queue is full. What goes to a masked or lost peer is dropped.
  bool Request(int peer, const Note& request);
  /// See Sender.
  uint64_t Fence(int peer);
  bool Done(int peer, uint64_t fence) const { return links_[peer]->sender.Done(fence); }

  // Each returns whether it did anything.
  bool Receive();
  bool Send();
  /// Declares lost each link that has acknowledged nothing for `patience`.
  void Tick(std::chrono::nanoseconds patience);
  /// Declares lost each link that has unacknowledged requests.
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
    /// For how many ticks sender.acknowledged() has stayed at `heard` while more was outstanding.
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
  /// The links for which Send() may have work.
  std::vector<Link*> active_;
  /// By NIC.
  std::vector<Events> events_;
  bool halted_ = false;
};

}  // namespace expertd::proxy
