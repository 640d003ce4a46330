#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/status.h"

namespace expertd {

/// A folder beside the daemon's socket, with a listening socket for each engine. Only a new
/// supervisor connects to them. It is thread-safe.
class Doors {
 public:
  struct Door {
    std::string name;
    Fd socket;
  };

  static absl::StatusOr<std::unique_ptr<Doors>> Open(const std::string& daemon_socket);
  /// Removes the folder, if it is empty and no successor has it.
  ~Doors();

  /// Returns a socket that listens.
  absl::StatusOr<Door> Create() const;
  /// Returns a connection to each engine that still runs, and removes the other doors.
  std::vector<Door> Knock() const;
  void Remove(const std::string& name) const;

 private:
  Doors(std::string path, Fd folder) : path_(std::move(path)), folder_(std::move(folder)) {}

  /// Short enough for a socket's address, however long the folder's path is.
  std::string PathOf(const std::string& name) const;

  const std::string path_;
  const Fd folder_;
};

}  // namespace expertd
