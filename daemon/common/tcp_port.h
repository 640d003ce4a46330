#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/status.h"
#include "daemon/common/refusal_log.h"

namespace expertd {

/// A listening port that anyone may reach, but that no flood can stop or drain of descriptors. It
/// keeps a bounded number of connections of each Standing, and closes the oldest to make room. The
/// listeners of gRPC and of prometheus-cpp do neither.
class TcpPort {
 public:
  /// Serves one connection as far as it can without blocking, starting when data first arrives.
  /// Returns the poll() events to wait for next, or 0 to close.
  using Visit = std::function<int16_t(int socket)>;

  /// Listens on each address of `host`, where "::" includes IPv4. With the `port` 0 it takes
  /// `preferred_port` if that is free, and otherwise any.
  static absl::StatusOr<std::unique_ptr<TcpPort>> Bind(const std::string& host, int port,
                                                       int preferred_port = 0);
  ~TcpPort();

  int port() const { return port_; }
  /// One of the sockets that listen.
  int listener() const { return listeners_.front().get(); }

  /// Starts the thread, which gives each connection its own copy of `visit`. At most
  /// `max_strangers` untrusted connections are served at once.
  void Serve(Visit visit, size_t max_strangers);
  /// Ends the thread. Connections stay open until the destructor.
  void StopServing();

  /// Lifts the time limit for the connection from this numeric address. Any thread may call it.
  void Trust(const std::string& host, int port) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  enum class Standing { kSilent, kStranger, kTrusted };

  struct Client {
    Fd socket;
    std::string host;
    int port = 0;
    Visit visit;
    int16_t events = 0;
    // The mutex guards `standing` and `since`.
    Standing standing = Standing::kSilent;
    /// When it has connected, or has last been trusted.
    absl::Time since;
  };
  using Clients = std::list<Client>;

  TcpPort(std::vector<Fd> listeners, int port, Fd stop)
      : listeners_(std::move(listeners)), port_(port), stop_(std::move(stop)) {}

  /// Runs one round of poll() and its handlers. Returns false once the thread is to end.
  bool Turn() ABSL_LOCKS_EXCLUDED(mutex_);
  void Advance(Clients::iterator client) ABSL_LOCKS_EXCLUDED(mutex_);
  void Accept(int listener) ABSL_LOCKS_EXCLUDED(mutex_);
  /// Closes the connections that are overdue or too many. Returns when the next will be overdue.
  absl::Time Trim() ABSL_LOCKS_EXCLUDED(mutex_);
  void Close(Clients::iterator client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t Room(Standing standing) const;

  const std::vector<Fd> listeners_;
  const int port_;
  const Fd stop_;
  Visit visit_;
  size_t max_strangers_ = 0;
  /// When accept() runs out of descriptors or memory, it is not retried until this time.
  absl::Time paused_until_ = absl::InfinitePast();
  RefusalLog refusals_;

  absl::Mutex mutex_;
  /// In order of `since`. Only the port's thread adds and removes clients.
  Clients clients_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace expertd
