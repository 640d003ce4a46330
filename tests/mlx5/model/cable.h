#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "base/fd.h"

namespace expertd::test::mlx5 {

/// Where a queue pair is: its NIC's address, and its number.
struct Endpoint {
  uint16_t nic;
  uint32_t pair;
};

/// One end of a reliable, ordered connection between queue pairs: a datagram socket in the abstract
/// namespace of this host. No call blocks.
class Cable {
 public:
  using Packet = std::vector<std::byte>;
  static constexpr size_t kMaxPacketBytes = size_t{65} << 10;

  /// Nothing if the endpoint is taken. A cable reaches only the endpoints of its own rail.
  static std::optional<Cable> Open(Endpoint own, int rail);

  void Connect(Endpoint remote);
  void Send(Packet packet);
  /// For a cable that is not connected. The packet is lost unless it can be sent at once.
  void SendTo(Endpoint remote, std::span<const std::byte> packet);
  /// Sends what the socket had no room for. Returns whether that was all.
  bool Drain();
  /// The next packet's bytes in `buffer`, or none.
  std::span<const std::byte> Receive(std::span<std::byte> buffer);

  int fd() const { return socket_.get(); }
  /// Whether a packet has found the other end gone.
  bool cut() const { return cut_; }

 private:
  Cable(Fd socket, int rail) : socket_(std::move(socket)), rail_(rail) {}

  Fd socket_;
  int rail_;
  std::deque<Packet> unsent_;
  bool cut_ = false;
};

}  // namespace expertd::test::mlx5
