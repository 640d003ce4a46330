#pragma once

#include <thread>

#include "base/clock.h"
#include "daemon/transport/proxy/ring_reader.h"

namespace expertd::proxy {

/// Drains several rings into one channel, and serves what that channel receives.
class ProxyThread {
 public:
  /// It takes the rings and peers whose number leaves `index` when divided by `threads`. `polls`
  /// says that whoever fills the rings cannot wake it.
  ProxyThread(int index, int threads, bool polls, Channel& channel, WindowAccess access,
              Links::Report report, Fd eventfd);
  ~ProxyThread();

  /// Only counters() may be used once the thread runs.
  Links& links() { return links_; }
  int eventfd() const { return eventfd_.get(); }

  /// With `greet`, it first exchanges a note with each peer.
  void Start(bool greet);
  pthread_t handle() { return thread_.native_handle(); }
  /// Returns a peer that has neither answered nor been lost by the deadline, or -1.
  int AwaitGreetings(absl::Time deadline);
  /// The thread ends once what is in the rings has arrived, or has stopped moving.
  void Close();

 private:
  using Clock = std::chrono::steady_clock;

  void Run();
  /// Takes turns until done(), and loses the links that are silent for patience().
  template <class Done, class Patience>
  void ServeUntil(Done done, Patience patience);
  bool TakeTurn();
  void Sleep(Clock::duration idle);
  bool has_entry() const;

  const bool polls_;
  Board& board_;
  Channel& channel_;
  Links links_;
  std::vector<RingReader> rings_;
  const Fd eventfd_;

  Clock::time_point now_;
  std::atomic<int> unanswered_ = -1;
  Notification greeted_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace expertd::proxy
