#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// A folder beside the daemon's socket, with a listening socket for each engine. Only a new
/// supervisor connects to them. It is thread-safe.
class AdoptionSockets {
 public:
  struct AdoptionSocket {
    std::string name;
    Fd socket;
  };

  static absl::StatusOr<std::unique_ptr<AdoptionSockets>> Open(const std::string& daemon_socket);
  /// Removes the folder, if it is empty and no successor has it.
  ~AdoptionSockets();

  /// Returns a socket that listens.
  absl::StatusOr<AdoptionSocket> Create() const;
  /// Connects to each engine that still runs, and removes the sockets of those that do not.
  std::vector<AdoptionSocket> ConnectAll() const;
  void Remove(const std::string& name) const;

 private:
  AdoptionSockets(std::string path, Fd folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  /// A path through /proc/self/fd, which fits a sockaddr_un however long the folder's path is.
  std::string PathOf(const std::string& name) const;

  const std::string path_;
  const Fd folder_;
};

}  // namespace expertd
