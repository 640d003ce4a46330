#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/abi/board.h"

namespace expertd::proxy {

/// Passes the board's futex on to eventfds. No one system call waits for both a futex and a NIC.
class Waker {
 public:
  Waker(Board& board, std::vector<int> eventfds);
  ~Waker();

 private:
  void Run(uint64_t seen);

  uint64_t& bell_;
  const std::vector<int> eventfds_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace expertd::proxy
