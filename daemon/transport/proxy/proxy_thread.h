#pragma once

#include <poll.h>

#include <thread>

#include "base/clock.h"
#include "daemon/transport/proxy/ring_reader.h"

namespace expertd::proxy {

/// Drains several rings into one channel of each NIC, and serves what those receive.
class ProxyThread {
 public:
  /// The thread serves the rings and peers whose number modulo `threads` is `index`.
  ProxyThread(int index, int threads, Backend& backend, std::vector<Channel*> channels,
              WindowAccess access, Links::Listener& listener, Fd eventfd);
  ~ProxyThread();

  /// Only counters() may be used once the thread runs.
  Links& links() { return links_; }
  int eventfd() const { return eventfd_.get(); }

  /// The thread first greets each peer, and declares lost those that miss the deadline.
  void Start(absl::Time deadline);
  pthread_t handle() { return thread_.native_handle(); }
  /// Returns whether each peer has answered or been lost by then.
  bool AwaitGreetings(absl::Time deadline) { return greeted_.WaitUntil(deadline); }
  /// The thread ends once what is in the rings has arrived, or has stopped moving.
  void Close();

 private:
  using Clock = std::chrono::steady_clock;

  void Run(absl::Time deadline);
  /// Polls until done(), and declares lost the links that are silent for patience().
  template <class Done, class Limit>
  void ServeUntil(Done done, Limit patience);
  bool TakeTurn();
  void Sleep(Clock::duration idle);
  bool has_entry() const;

  Backend& backend_;
  /// Set if a GPU fills the rings. A GPU cannot wake the thread, so the thread must poll.
  const bool polls_ = backend_.nic_access().gpu >= 0;
  Board& board_;
  Links links_;
  std::vector<RingReader> rings_;
  const Fd eventfd_;
  std::vector<pollfd> wakers_;

  Clock::time_point now_;
  Notification greeted_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace expertd::proxy
