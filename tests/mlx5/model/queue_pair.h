#pragma once

#include <map>

#include "tests/mlx5/model/cable.h"
#include "tests/mlx5/model/rings.h"

namespace expertd::test::mlx5 {

struct Region {
  std::byte* start;
  uint64_t bytes;
  /// What requests call `start`.
  uint64_t address;
  /// Of ibv_access_flags.
  unsigned access;
  std::shared_ptr<Bus> bus;
};

/// By key.
using Regions = std::map<uint32_t, Region>;

struct Behaviour {
  /// If not 0, the NIC works in bursts of random size, with random pauses.
  uint64_t seed = 0;
  /// If `syndrome` is not 0, each queue's request of this number fails with it.
  uint64_t failing_request = 0;
  uint8_t syndrome = 0;
  /// NICs of different rails do not reach one another.
  int rail = 0;
  /// If not 0, the network loses writes of more bytes than this, as where a switch's MTU is small.
  uint64_t path_mtu = 0;
};

/// Both roles of a reliable connection: it sends its own requests, and performs the other end's.
class QueuePair {
 public:
  QueuePair(const RingAddresses& rings, uint32_t number, Cable cable, const Regions& regions,
            const Behaviour& behaviour)
      : rings_(rings, number), cable_(std::move(cable)), regions_(regions), behaviour_(behaviour) {}

  Rings& rings() { return rings_; }
  Cable& cable() { return cable_; }

  /// Packets for a pair of the same NIC skip the cable.
  void SetNeighbour(QueuePair* neighbour) { neighbour_ = neighbour; }
  QueuePair* neighbour() const { return neighbour_; }

  /// Works on at most `most` requests. Returns whether anything moved.
  bool Advance(uint64_t most);
  void Receive(std::span<const std::byte> packet);
  /// Finds out whether the other end, from which an answer is due, is still there.
  void Probe();

 private:
  enum class Kind : uint8_t { kProbe, kWrite, kAdd, kAnswer };
  struct Header {
    Kind kind;
    /// Whether it is the last packet of its request, and so is answered.
    bool last;
    uint8_t syndrome;
    uint32_t key;
    uint64_t address;
    uint64_t value;
  };

  /// Null unless the bytes lie in a region with that access.
  std::pair<Bus*, std::byte*> Find(uint32_t key, uint64_t address, uint64_t bytes,
                                   unsigned access) const;
  void Send(const Header& header, std::span<const std::byte> payload = {});
  void SendPiece(Request& request);
  void Handle(const Header& header, std::span<const std::byte> payload);
  Header Perform(const Header& header, std::span<const std::byte> payload) const;
  bool Retire();

  Rings rings_;
  Cable cable_;
  const Regions& regions_;
  const Behaviour& behaviour_;
  QueuePair* neighbour_ = nullptr;
  /// Fetched and not retired. The first `sent_` have left, and `offset_` bytes of the next.
  std::deque<Request> requests_;
  size_t sent_ = 0;
  uint64_t offset_ = 0;
  std::deque<Header> answers_;
  std::vector<std::byte> piece_;
  bool failed_ = false;
  /// As a responder: it has refused a request, and performs no more.
  bool refusing_ = false;
};

}  // namespace expertd::test::mlx5
