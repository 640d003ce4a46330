#include "python/binding/waits.h"

#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "python/binding/errors.h"

namespace expertd::binding {
namespace {

/// What the main thread shares with one helper thread.
struct Desk {
  void Serve() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [this] { return call || dismissed; });
      if (!call) return;
      lock.unlock();
      const bool failed = call() != EXPERTD_OK;
      lock.lock();
      failure = failed ? std::optional(Failure::Last()) : std::nullopt;
      call = nullptr;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  LibraryCall call;
  std::optional<Failure> failure;
  bool dismissed = false;
};

/// The main thread's end of a helper, whose thread ends after this object and its last call.
class Helper {
 public:
  Helper() {
    std::thread([desk = desk_] { desk->Serve(); }).detach();
  }
  Helper(const Helper&) = delete;
  ~Helper() {
    if (!exists()) return;
    const std::scoped_lock lock(desk_->mutex);
    desk_->dismissed = true;
    desk_->changed.notify_all();
  }

  /// A forked child has no helper's thread. It keeps the desk, to which that thread still refers.
  bool exists() const { return pid_ == getpid(); }

  void Start(LibraryCall call) {
    const std::scoped_lock lock(desk_->mutex);
    desk_->call = std::move(call);
    desk_->changed.notify_all();
  }

  /// Waits a moment, and returns whether the call has ended.
  bool Await() {
    return WithoutGil([this] {
      std::unique_lock lock(desk_->mutex);
      return desk_->changed.wait_for(lock, kSignalCheck, [this] { return !desk_->call; });
    });
  }

  std::optional<Failure> TakeFailure() { return std::move(desk_->failure); }

 private:
  const std::shared_ptr<Desk> desk_ = std::make_shared<Desk>();
  const pid_t pid_ = getpid();
};

/// Only the main thread uses it. A handler that waits while the helper is busy makes another.
Helper* idle = nullptr;

}  // namespace

void RunInterruptibly(LibraryCall call, const std::function<void()>& stop, Unfinished unfinished) {
  if (gettid() != getpid()) return Succeed(WithoutGil(call));
  std::unique_ptr<Helper> helper(std::exchange(idle, nullptr));
  if (helper == nullptr || !helper->exists()) helper = std::make_unique<Helper>();
  helper->Start(std::move(call));
  while (!helper->Await()) {
    if (PyErr_CheckSignals() != 0) {
      const Raised interruption;
      if (helper->exists()) stop();
      while (unfinished == Unfinished::kAwaited && helper->exists() && !helper->Await()) continue;
      throw Raised(interruption);
    }
    if (!helper->exists()) {
      throw Failure{EXPERTD_FAILED_PRECONDITION,
                    "the call belongs to the process that forked this one"};
    }
  }
  std::optional<Failure> failure = helper->TakeFailure();
  delete std::exchange(idle, helper.release());
  if (failure) throw Failure(*std::move(failure));
}

}  // namespace expertd::binding
