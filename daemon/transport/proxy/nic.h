// All that the proxy asks of a network: writes to a peer's memory, in any order, each with a tag
// that the peer gets once the write has landed.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "kernels/abi/atomics.h"
#include "kernels/host/backend.h"

namespace expertd::proxy {

/// The window, or the proxy's own host memory (mail.h).
enum Area : uint8_t { kWindow, kMail };
constexpr int kAreas = 2;

constexpr uint32_t kMaxWriteBytes = 1 << 20;

/// Patience() is how long a link may be silent before it is lost: half the group's timeout, so that
/// a dead link is reported before a wait for it times out, but at least this.
constexpr std::chrono::nanoseconds kLeastPatience = std::chrono::milliseconds(1500);
inline std::chrono::nanoseconds Patience(const Board& board) {
  return Max(kLeastPatience, std::chrono::nanoseconds(LoadRelaxed(board.timeout_ns) / 2));
}

struct Write {
  Area from_area;
  Area to_area;
  uint32_t bytes;
  uint32_t tag;
  uint64_t from;
  uint64_t to;
  /// The peer gets no completion for an untagged write. Only an ordered channel takes one.
  bool tagged = true;
};

struct Events {
  struct Failure {
    /// -1 if the channel itself has failed.
    int peer;
    std::string cause;
  };
  std::vector<uint32_t> tags;
  std::vector<Failure> failures;
};

/// One thread's way to its peers through one NIC. No method blocks.
class Channel {
 public:
  virtual ~Channel() = default;

  /// Whether a tag also says that all earlier writes to that peer have landed.
  virtual bool ordered() const { return false; }
  /// Posts as many of `writes` as fit, in order, and returns the count. Poll() reports failures.
  virtual size_t Post(int peer, std::span<const Write> writes) = 0;
  /// Makes progress, and appends what has happened.
  virtual void Poll(Events& events) = 0;
  /// Whether a write to `peer` has yet to leave.
  virtual bool sending(int peer) const = 0;
  /// The NIC's asynchronous events, which concern no single peer. It may make a system call.
  virtual std::vector<std::string> TakeNews() { return {}; }

  /// Returns false if Poll() has work. Otherwise fd() becomes readable when it gets some.
  virtual bool PrepareToSleep() = 0;
  /// -1 if the channel can only be polled.
  virtual int fd() const = 0;
};

/// A NIC, with one channel for each proxy thread. Of n channels, number `peer % n` serves `peer`.
class Nic {
 public:
  virtual ~Nic() = default;

  /// For people.
  virtual std::string name() const = 0;
  /// Its folder in sysfs, or nothing.
  virtual std::string device() const = 0;
  /// Whether the NIC could reach GPU memory, so that using a bounce buffer is worth a warning.
  virtual bool is_rdma() const = 0;

  /// Registers the window's bytes from `begin` to `end`, and returns the method, for people.
  virtual absl::StatusOr<std::string> RegisterWindow(Backend& backend, std::byte* window,
                                                     uint64_t begin, uint64_t end) = 0;
  virtual absl::Status RegisterMail(std::span<std::byte> mail) = 0;

  /// Valid once the memory is registered.
  virtual std::string endpoint_address() const = 0;
  virtual absl::Status Connect(int peer, std::string_view endpoint_address) = 0;
  virtual Channel& channel(int index) = 0;
};

/// A rank's NICs. One NIC may be listed several times. A link has a *stripe* for each index that
/// both its ranks have.
using Nics = std::vector<std::unique_ptr<Nic>>;

}  // namespace expertd::proxy
