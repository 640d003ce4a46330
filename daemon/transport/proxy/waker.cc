#include "daemon/transport/proxy/waker.h"

#include <sys/eventfd.h>

#include "base/futex.h"
#include "kernels/abi/atomics.h"

namespace expertd::proxy {

Waker::Waker(Board& board, std::vector<int> eventfds)
    : bell_(board.rings[0].bell),
      eventfds_(std::move(eventfds)),
      thread_(&Waker::Run, this, LoadAcquire(bell_)) {}

Waker::~Waker() {
  stopping_ = true;
  AddRelease(bell_, 1);
  WakeSleepers(bell_);
  thread_.join();
}

void Waker::Run(uint64_t seen) {
  // Bounded, since the worker can write the futex word and so hide the destructor's wake.
  const timespec limit{.tv_sec = 1};
  while (!stopping_) {
    SleepOn(bell_, seen, &limit);
    seen = LoadAcquire(bell_);
    for (const int fd : eventfds_) eventfd_write(fd, 1);
  }
}

}  // namespace expertd::proxy
