#include "daemon/transport/proxy/proxy_thread.h"

#include <sys/eventfd.h>

#include "base/clock.h"

namespace expertd::proxy {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::nanoseconds;
using std::chrono::seconds;

/// How long an idle thread spins before it sleeps. With a GPU this spans the gap between layers.
constexpr microseconds kAlertIfWoken{50};
constexpr milliseconds kAlertIfPolling{100};
/// A thread that must poll sleeps for its idle time so far, divided by this.
constexpr int kNapsInIdleTime = 256;
constexpr nanoseconds kShortestNap = microseconds(100);
constexpr nanoseconds kLongestNap = milliseconds(8);

constexpr seconds kLongestDrain{10};
constexpr milliseconds kLongestFarewell{500};

}  // namespace

ProxyThread::ProxyThread(int index, int threads, Backend& backend, std::vector<Channel*> channels,
                         WindowAccess access, Links::Listener& listener, Fd eventfd)
    : backend_(backend),
      board_(access.board()),
      links_(std::move(channels), access, listener),
      eventfd_(std::move(eventfd)) {
  for (int ring = index; ring < kRings; ring += threads) {
    rings_.emplace_back(access.view(), board_, ring, links_);
  }
}

ProxyThread::~ProxyThread() {
  Close();
  if (thread_.joinable()) thread_.join();
}

void ProxyThread::Start(absl::Time deadline) {
  thread_ = std::thread(&ProxyThread::Run, this, deadline);
  pthread_setname_np(handle(), "expertd-proxy");
}

void ProxyThread::Close() {
  closing_ = true;
  eventfd_write(eventfd_.get(), 1);
}

void ProxyThread::Run(absl::Time deadline) {
  const auto binding = backend_.BindThread();
  links_.Greet();
  ServeUntil([&] { return links_.unfinished() < 0 || closing_ || SteadyNow() >= deadline; },
             [] { return nanoseconds::max(); });
  links_.LoseUnfinished("it does not answer; check the route, the MTU and the firewall");
  greeted_.Notify();

  ServeUntil([&] { return closing_.load(); }, [&] { return Patience(board_); });

  const auto finish_within = [&](Clock::duration limit, auto done) {
    const Clock::time_point until = Clock::now() + limit;
    ServeUntil(
        [&] {
          for (const int peer : links_.peers()) links_.Fence(peer);
          return now_ > until || (links_.unfinished() < 0 && done());
        },
        [] { return kLeastPatience; });
  };
  finish_within(kLongestDrain, [&] { return !has_entry(); });
  for (const int peer : links_.peers()) links_.Request(peer, {Note::kFarewell});
  finish_within(kLongestFarewell, [&] { return !links_.sending(); });
}

template <class Done, class Limit>
void ProxyThread::ServeUntil(Done done, Limit patience) {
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
  wakers_.assign({{eventfd_.get(), POLLIN}});
  for (const Channel* channel : links_.channels()) wakers_.push_back({channel->fd(), POLLIN});
  if (links_.refused() || std::ranges::count(wakers_, -1, &pollfd::fd) != 0 || closing_)
    limit = nap;
  if (!has_entry() && std::ranges::all_of(links_.channels(), &Channel::PrepareToSleep)) {
    const nanoseconds step = polls_ ? Min(nap, limit) : limit;
    const timespec timeout{.tv_nsec = step.count()};
    const Clock::time_point until = now_ + limit;
    while (ppoll(wakers_.data(), wakers_.size(), &timeout, nullptr) == 0 && !has_entry() &&
           Clock::now() < until) {
    }
    if (eventfd_t count = 0; wakers_[0].revents != 0) eventfd_read(eventfd_.get(), &count);
  } else {
    std::this_thread::yield();
  }
  for (RingReader& ring : rings_) ring.SetAsleep(false);
}

}  // namespace expertd::proxy
