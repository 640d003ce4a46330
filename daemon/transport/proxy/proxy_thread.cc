#include "daemon/transport/proxy/proxy_thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "kernels/protocol/atomics.h"

namespace expertd::proxy {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::nanoseconds;
using std::chrono::seconds;

/// How long an idle thread keeps looking. Under a GPU it outlasts the gaps between layers.
constexpr microseconds kAlertIfWoken{50};
constexpr milliseconds kAlertIfPolling{100};
/// A thread that nothing will wake naps for this part of the time that it has been idle.
constexpr int kNapsInIdleTime = 256;
constexpr nanoseconds kShortestNap = microseconds(100);
constexpr nanoseconds kLongestNap = milliseconds(8);

constexpr nanoseconds kLeastPatience = milliseconds(1500);
constexpr seconds kLongestDrain{10};
constexpr milliseconds kLongestFarewell{500};

}  // namespace

ProxyThread::ProxyThread(int index, int threads, bool polls, Channel& channel, WindowAccess access,
                         Links::Report report, Fd eventfd)
    : polls_(polls),
      board_(access.board()),
      channel_(channel),
      links_(channel, access, std::move(report)),
      eventfd_(std::move(eventfd)) {
  for (int ring = index; ring < kRings; ring += threads) {
    rings_.emplace_back(access.view(), board_, ring, links_);
  }
}

ProxyThread::~ProxyThread() {
  Close();
  if (thread_.joinable()) thread_.join();
}

void ProxyThread::Start(bool greet) {
  for (const int peer : links_.peers()) {
    if (!greet) break;
    links_.Request(peer, {Note::kNothing});
    links_.Fence(peer);
  }
  unanswered_ = links_.unfinished();
  thread_ = std::thread(&ProxyThread::Run, this);
  pthread_setname_np(handle(), "expertd-proxy");
}

int ProxyThread::AwaitGreetings(absl::Time deadline) {
  greeted_.WaitUntil(deadline);
  return unanswered_;
}

void ProxyThread::Close() {
  closing_ = true;
  eventfd_write(eventfd_.get(), 1);
}

void ProxyThread::Run() {
  ServeUntil([&] { return (unanswered_ = links_.unfinished()) < 0 || closing_; },
             [] { return nanoseconds::max(); });
  greeted_.Notify();
  if (unanswered_ >= 0) return;

  // A dead link is known as such before the wait for it times out.
  ServeUntil([&] { return closing_.load(); },
             [&] { return Max(kLeastPatience, nanoseconds(LoadRelaxed(board_.timeout_ns) / 2)); });

  const auto finish_within = [&](Clock::duration limit, auto done) {
    const Clock::time_point deadline = Clock::now() + limit;
    ServeUntil(
        [&] {
          for (const int peer : links_.peers()) links_.Fence(peer);
          return now_ > deadline || (links_.unfinished() < 0 && done());
        },
        [] { return kLeastPatience; });
  };
  finish_within(kLongestDrain, [&] { return !has_entry(); });
  for (const int peer : links_.peers()) links_.Request(peer, {Note::kFarewell});
  finish_within(kLongestFarewell, [&] { return !links_.sending(); });
}

template <class Done, class Patience>
void ProxyThread::ServeUntil(Done done, Patience patience) {
  const Clock::duration alert = polls_ ? kAlertIfPolling : kAlertIfWoken;
  now_ = Clock::now();
  Clock::time_point worked = now_;
  Clock::time_point ticked = now_;
  for (bool busy = true; !done();) {
    if (!busy && now_ - worked < alert) std::this_thread::yield();
    if (!busy && now_ - worked >= alert) Sleep(now_ - worked);
    busy = TakeTurn();
    now_ = Clock::now();
    if (now_ - ticked >= Links::kTick) {
      ticked = now_;
      links_.Tick(patience());
      for (RingReader& ring : rings_) ring.EndQuiets();
    }
    if (busy) worked = now_;
  }
}

bool ProxyThread::TakeTurn() {
  bool busy = false;
  for (RingReader& ring : rings_) busy = ring.Take() || busy;
  busy = links_.Send() || busy;
  if (links_.Receive()) {
    links_.Send();
    busy = true;
  }
  for (RingReader& ring : rings_) ring.EndQuiets();
  return busy;
}

bool ProxyThread::has_entry() const { return std::ranges::any_of(rings_, &RingReader::has_entry); }

void ProxyThread::Sleep(Clock::duration idle) {
  const nanoseconds nap =
      std::clamp<nanoseconds>(idle / kNapsInIdleTime, kShortestNap, kLongestNap);
  nanoseconds limit = links_.unfinished() >= 0 ? nanoseconds(Links::kTick) : milliseconds(500);
  for (RingReader& ring : rings_) ring.SetAsleep(true);
  if (links_.refused() || channel_.fd() < 0 || closing_) limit = nap;
  if (!has_entry() && channel_.PrepareToSleep()) {
    pollfd wakers[] = {{eventfd_.get(), POLLIN}, {channel_.fd(), POLLIN}};
    const nanoseconds step = polls_ ? Min(nap, limit) : limit;
    const timespec timeout{.tv_nsec = step.count()};
    const Clock::time_point until = now_ + limit;
    while (ppoll(wakers, 2, &timeout, nullptr) == 0 && !has_entry() && Clock::now() < until) {
    }
    if (eventfd_t count = 0; wakers[0].revents != 0) eventfd_read(eventfd_.get(), &count);
  } else {
    std::this_thread::yield();
  }
  for (RingReader& ring : rings_) ring.SetAsleep(false);
}

}  // namespace expertd::proxy
