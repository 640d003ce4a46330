#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/abi/board.h"

namespace expertd::proxy {

/// Forwards wakes of the board's futex to eventfds, as no system call waits for a futex and a NIC.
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
